import pytest
import unet
import upscale
from alone import batch, check_alone
from zoo import enliven


@pytest.mark.parametrize("example", [unet, upscale], ids=lambda module: module.__name__)
def test_the_loss_falls(example):
    losses = example.train()
    assert max(losses[-5:]) < losses[0] / 5


def test_the_unet_matches_each_image_alone():
    check_alone(enliven(unet.UNet(width=4)), batch([(8, 8), (21, 13)], 3))
