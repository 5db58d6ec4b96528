"""Trains the usual CRNN to read lines of text of different widths, with the CTC loss."""

import itertools

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.data import DataLoader

import torchragged

HEIGHT, LETTERS, BLANK = 32, 6, 0


def written_lines(count: int) -> list[tuple[Tensor, Tensor]]:
    """Noisy [1, 32, W] lines in a script of random glyphs, and their letters, counted from 1."""
    glyphs = torch.rand(LETTERS, 1, 4, 2, generator=torch.Generator().manual_seed(0)).round()
    samples = []
    for _ in range(count):
        text = torch.randint(LETTERS, (int(torch.randint(1, 7, ())),))
        widths = torch.randint(8, 13, text.shape).tolist()
        drawn = [F.interpolate(glyphs[k, None], (HEIGHT, w))[0] for k, w in zip(text, widths)]
        line = torch.cat([F.pad(2 * glyph - 1, (2, 2)) for glyph in drawn], 2)
        samples.append((line + 0.2 * torch.randn_like(line), text + 1))
    return samples


class BidirectionalLSTM(nn.Module):
    def __init__(self, inputs: int, hidden: int, outputs: int) -> None:
        super().__init__()
        self.rnn = nn.LSTM(inputs, hidden, bidirectional=True)
        self.embedding = nn.Linear(2 * hidden, outputs)

    def forward(self, x: Tensor) -> Tensor:
        recurrent, _ = self.rnn(x)
        steps, count, features = recurrent.size()
        return self.embedding(recurrent.view(steps * count, features)).view(steps, count, -1)


class CRNN(nn.Module):
    """That of Shi, Bai and Yao (2015), written for dense batches. It gives [W / 4 + 1, N, C]."""

    def __init__(self, classes: int, width: int = 64, hidden: int = 256) -> None:
        super().__init__()
        channels = [1, *[width * factor for factor in (1, 2, 4, 4, 8, 8, 8)]]
        self.cnn = nn.Sequential()
        for k, (inputs, outputs) in enumerate(itertools.pairwise(channels)):
            self.cnn.append(nn.Conv2d(inputs, outputs, *((3, 1, 1) if k < 6 else (2, 1, 0))))
            if k in (2, 4, 6):
                self.cnn.append(nn.BatchNorm2d(outputs))
            self.cnn.append(nn.ReLU(inplace=True))
            if k in (0, 1, 3, 5):
                self.cnn.append(nn.MaxPool2d(2) if k < 2 else nn.MaxPool2d(2, (2, 1), (0, 1)))
        self.rnn = nn.Sequential(
            BidirectionalLSTM(channels[-1], hidden, hidden),
            BidirectionalLSTM(hidden, hidden, classes),
        )

    def forward(self, lines: Tensor) -> Tensor:
        features = self.cnn(lines)
        assert features.size(2) == 1, "the height of the features must be 1"
        return self.rnn(features.squeeze(2).permute(2, 0, 1))


def read(scores: Tensor) -> list[list[int]]:
    """The best class at each step of each line, without repeats and blanks."""
    paths = [best.unique_consecutive() for best in scores.argmax(2).unbind(1)]
    return [path[path != BLANK].tolist() for path in paths]


def train(epochs: int = 8) -> float:
    """Returns the share of fresh lines that it reads without a mistake."""
    torch.manual_seed(0)
    collate = torchragged.Collate(listed=1)
    loader = DataLoader(written_lines(256), 8, shuffle=True, collate_fn=collate)
    model, criterion = CRNN(LETTERS + 1, width=4, hidden=32), nn.CTCLoss(BLANK)
    optimizer = torch.optim.Adam(model.parameters(), 5e-3)
    for epoch in range(epochs):
        for lines, texts in loader:
            scores = model(lines).log_softmax(2)
            # `scores.size(0)` holds each line's own number of steps.
            loss = criterion(scores, torch.cat(texts), scores.size(0), [len(t) for t in texts])
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
        print(f"epoch {epoch}  loss {loss.item():.4f}")
    lines, texts = collate(written_lines(100))
    with torch.no_grad():
        found = read(model.eval()(lines))
    accuracy = sum(own == text.tolist() for own, text in zip(found, texts)) / len(texts)
    print(f"{accuracy:.0%} of lines read without a mistake in {lines}")
    return accuracy


if __name__ == "__main__":
    train()
