"""Trains on two processes under a library, and writes down the batches that each rank saw.

python trainer_runs.py SCENARIO FOLDER
"""

import json
import os
import sys
from pathlib import Path

import torch
from torch.utils.data import DataLoader

import torchragged

EPOCHS = 4
BUDGET = 300
SIZES = torch.randint(2, 14, (40, 2), generator=torch.Generator().manual_seed(0)).tolist()


def loader(workers=0, **options):
    samples = [(torch.full((3, *size), index / 40), index) for index, size in enumerate(SIZES)]
    sampler = torchragged.PixelBudgetSampler(SIZES, BUDGET, **options)
    return DataLoader(
        samples, batch_sampler=sampler, collate_fn=torchragged.collate, num_workers=workers
    )


def network():
    return torch.nn.Sequential(torch.nn.Conv2d(3, 2, 3, padding=1), torch.nn.AdaptiveAvgPool2d(1))


def lightning_task(make_loader=None):
    import lightning

    class Task(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.network = network()
            self.seen = {"train": [[] for _ in range(EPOCHS)], "val": [[] for _ in range(EPOCHS)]}

        def training_step(self, batch):
            self.seen["train"][self.current_epoch].append(batch[1].tolist())
            return self.network(batch[0]).square().mean()

        def validation_step(self, batch):
            self.seen["val"][self.current_epoch].append(batch[1].tolist())

        def predict_step(self, batch):
            return batch[1].tolist()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    task = Task()
    if make_loader:
        task.train_dataloader = make_loader
        task.val_dataloader = lambda: make_loader(shuffle=False)
    return task


def lightning_trainer(**options):
    import lightning

    quiet = dict.fromkeys(
        ["logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"], False
    )
    options = {"max_epochs": EPOCHS, "num_sanity_val_steps": 0, **quiet, **options}
    return lightning.Trainer(accelerator="cpu", **options)


def write(folder, rank, seen):
    Path(folder, f"{rank}.json").write_text(json.dumps(seen))


def run_lightning(folder, strategy, made_in):
    task = lightning_task(loader if made_in == "hooks" else None)
    task.on_train_end = lambda: write(folder, task.global_rank, task.seen)
    loaders = () if made_in == "hooks" else (loader(), loader(shuffle=False))
    trainer = lightning_trainer(devices=2, strategy=strategy, use_distributed_sampler=False)
    trainer.fit(task, *loaders)


def run_accelerate(rank, folder):
    os.environ.update(RANK=str(rank), LOCAL_RANK=str(rank), WORLD_SIZE="2", LOCAL_WORLD_SIZE="2")
    from accelerate import Accelerator
    from accelerate.data_loader import prepare_data_loader

    accelerator = Accelerator(cpu=True)
    model = network()
    model, optimizer = accelerator.prepare(model, torch.optim.SGD(model.parameters(), 0.1))

    def epoch(batches):
        seen = []
        for images, labels in batches:
            optimizer.zero_grad()
            accelerator.backward(model(images).square().mean())
            optimizer.step()
            seen.append(labels.tolist())
        return seen

    def refusal(batches):
        try:
            epoch(batches)
        except RuntimeError as error:
            return str(error)

    prepared, own = accelerator.prepare(loader(num_replicas=1)), loader()
    seen = {"prepared": [epoch(prepared) for _ in range(EPOCHS)], "own": []}
    for number in range(EPOCHS):
        own.batch_sampler.set_epoch(number)
        seen["own"].append(epoch(own))
    twice = accelerator.prepare(loader())
    seen["refusals"] = [
        refusal(twice),
        refusal(accelerator.skip_first_batches(twice, 1)),
        refusal(accelerator.prepare(loader(workers=1))),
        refusal(prepare_data_loader(loader(), put_on_device=True, dispatch_batches=True)),
    ]
    write(folder, rank, seen)
    accelerator.end_training()


if __name__ == "__main__":
    scenario, folder = sys.argv[1:]
    if scenario == "accelerate":
        torch.multiprocessing.start_processes(run_accelerate, (folder,), 2, start_method="fork")
    else:
        run_lightning(folder, *scenario.split(","))
