"""Calls into torchmetrics, kornia and segmentation-models-pytorch, each with its oracle.

x and y are [N, 3, H, W] images, and g and d have one channel. z holds [N, 5, H, W] logits, and j
and k [N, H, W] labels, which o and u are one-hot. p holds [N, 1, H, W] logits and b binary labels.
v is k with some pixels set to 255. `kernels` has a 3x3 kernel for each image; all share `kernel`
and the class weights w.
"""

import contextlib
import functools
from unittest import mock

import torch
import torch.nn.functional as F
from alone import leaves

from oracle import assert_close
from torchragged import RaggedBatch

# No image is taller than wide, as torchmetrics' Hausdorff distance fails on such an image alone.
# A batch of as many images as channels comes first: there, an axis is easily taken for another.
SIZES = [
    [(44, 52), (42, 48), (45, 57)],
    [(42, 47), (43, 51)],
    [(43, 46)],
    [(44, 48)] * 4,
]

# Each image gets what it gets alone.
EACH = """
TI.image_gradients(x)
TI.error_relative_global_dimensionless_synthesis(x, y, reduction="none")
ms_ssim(x, y, data_range=1.0, betas=(0.4, 0.6), reduction="none")
TI.peak_signal_noise_ratio(x, y, 1.0, reduction="none", dim=(1, 2, 3))
TI.spatial_correlation_coefficient(x, y, reduction="none")
TI.spectral_angle_mapper(x, y, reduction="none")
ssim(x, y, data_range=1.0, reduction="none")
ssim(x, y, False, data_range=(0.1, 0.9), reduction="none", return_full_image=True)
ssim(x, y, data_range=1.0, reduction="none", return_contrast_sensitivity=True)
TI.total_variation(x, reduction="none")
TI.universal_image_quality_index(x, y, reduction="none")
TI.visual_information_fidelity(x.detach(), y, reduction="none")
TS.dice_score(o, u, 5, average="macro")
TS.dice_score(j, k, 5, average="none", input_format="index", include_background=False)
TS.dice_score(z, k, 5, average="weighted", input_format="mixed")
TS.generalized_dice_score(o, u, 5)
TS.generalized_dice_score(j, k, 5, per_class=True, weight_type="simple", input_format="index")
TS.hausdorff_distance(o, u, 5)
TS.mean_iou(o, u)
TS.mean_iou(j, k, 5, per_class=True, input_format="index")
TF.accuracy(z, k, "multiclass", num_classes=5, multidim_average="samplewise")
TF.f1_score(p, b, "binary", multidim_average="samplewise")
TF.stat_scores(z, o, "multilabel", num_labels=5, average=None, multidim_average="samplewise")
TF.exact_match(j, k, "multiclass", num_classes=5, multidim_average="samplewise")
KL.binary_focal_loss_with_logits(z, o.double())
KL.cauchy_loss(x, y)
KL.charbonnier_loss(x, y)
KL.focal_loss(z, k, 0.5)
KL.focal_loss(z, v, 0.5, weight=w, ignore_index=255)
KL.geman_mcclure_loss(x, y)
KL.js_div_loss_2d(x, y, "none")
KL.kl_div_loss_2d(x, y, "none")
KL.mutual_information_loss_2d(g, d)
KL.normalized_mutual_information_loss_2d(g, d)
KL.one_hot(k, 5, k.device, torch.float64)
KL.ssim_loss(x, y, 5, reduction="none")
KL.ssim_loss(x, y, 5, reduction="none", padding="valid")
KL.ssim3d_loss(x[:, None], y[:, None], 3, reduction="none")
KL.total_variation(x)
KL.total_variation(x, "mean")
KL.welsch_loss(x, y)
KL.MS_SSIMLoss(sigmas=(0.5, 1.0), reduction="none")(x, y)
KL.HausdorffERLoss(k=2, reduction="none")(z, k[:, None]).transpose(0, 1)
KF.bilateral_blur(x, 3, 0.1, (1.5, 1.5))
KF.blur_pool2d(x, 3)
KF.box_blur(x, 3)
KF.box_blur(x, (3, 5), "replicate", separable=True)
KF.canny(x)
KF.canny(x, hysteresis=False)
KF.convolve2d(x, kernel)
KF.correlate2d(x, kernel)
KF.edge_aware_blur_pool2d(x, 3)
KF.fft_conv(x, kernel)
KF.fft_conv(x, kernels)
KF.filter2d(x, kernel)
KF.filter2d(x, kernel, "circular", padding="valid")
KF.filter2d(x, kernels)
KF.filter2d_separable(x, kernel[:, 0], kernel[:, 1])
KF.filter3d(x[:, None], kernel[None])
KF.gaussian_blur2d(x, 5, (1.5, 1.0))
KF.gaussian_blur2d(x, 5, kernels[:, 0, :2], separable=False)
KF.guided_blur(g, x, 3, 0.1)
KF.guided_blur(y, x, 3, 0.1)
KF.guided_blur(y, x, 3, 0.1, subsample=2)
KF.in_range(x, (0.2, 0.3, 0.1), (0.8, 0.9, 0.7))
KF.joint_bilateral_blur(x, y, 3, 0.1, (1.5, 1.5))
KF.laplacian(x, 3)
KF.max_blur_pool2d(x, 3)
KF.median_blur(x, 3)
KF.median_blur(x, (3, 7))
KF.motion_blur(x, 5, 30.0, 0.5)
KF.motion_blur(x, 5, kernels[:, 0, 0] * 50, kernels[:, 0, 1] - 1)
KF.motion_blur3d(x[:, None], 3, (0.0, 30.0, 10.0), 0.5)
KF.otsu_threshold(x)[0]
KF.sobel(x)
KF.spatial_gradient(x)
KF.spatial_gradient(x, "diff", 2)
KF.spatial_gradient3d(x[:, None])
KF.unsharp_mask(x, 3, (1.5, 1.5))
SL.SoftBCEWithLogitsLoss(reduction="none", smooth_factor=0.1)(p, b.double())
SL.SoftCrossEntropyLoss("none", 0.1, 255)(z, v)
SM.get_stats(j, k, "multiclass", num_classes=5)
SM.get_stats(p, b, "binary", threshold=0.5)
"""
# The mean of what the images get alone.
MEAN_OF_IMAGES = """
TI.error_relative_global_dimensionless_synthesis(x, y)
MI.ErrorRelativeGlobalDimensionlessSynthesis()(x, y)
ms_ssim(x, y, data_range=1.0, betas=(0.4, 0.6))
ssim(x, y, data_range=1.0)
TI.total_variation(x, "mean")
TI.visual_information_fidelity(x.detach(), y)
KL.dice_loss(z, k)
KL.dice_loss(z, v, "macro", ignore_index=255)
KL.DiceLoss(weight=w)(z, k)
KL.js_div_loss_2d(x, y)
KL.kl_div_loss_2d(x, y)
KL.lovasz_hinge_loss(p, b[:, 0])
KL.lovasz_softmax_loss(z, k)
KL.tversky_loss(z, k, 0.3, 0.7)
SL.LovaszLoss("binary", per_image=True)(p, b)
SL.LovaszLoss("multiclass", per_image=True)(z, k)
"""
# The mean over all real pixels of the maps that the images get alone, where `mean` is "none".
MEAN_OF_MAPS = """
TI.spectral_angle_mapper(x, y, mean or "elementwise_mean")
TI.universal_image_quality_index(x, y, reduction=mean or "elementwise_mean")
KL.ssim_loss(x, y, 5, reduction=mean or "mean")
KL.SSIMLoss(5, reduction=mean or "mean", padding="valid")(x, y)
KL.MS_SSIMLoss(sigmas=(0.5, 1.0), reduction=mean or "mean")(x, y)
KL.HausdorffERLoss(k=2, reduction=mean or "mean")(z, k[:, None])
"""
# What one image gets that holds the pixels of all.
POOLED = """
TI.peak_signal_noise_ratio(x, y, 1.0)
TS.dice_score(o, u, 5, average="macro", aggregation_level="global")
TF.accuracy(z, k, "multiclass", num_classes=5)
TF.accuracy(z, v, "multiclass", num_classes=5, average="macro", top_k=2, ignore_index=255)
TF.accuracy(p, b, "binary")
TF.confusion_matrix(j, v, "multiclass", num_classes=5, ignore_index=255)
TF.f1_score(z, o, "multilabel", num_labels=5)
TF.jaccard_index(z, k, "multiclass", num_classes=5)
TF.mean_absolute_error(x, y)
TF.mean_squared_error(x, y)
KL.binary_focal_loss_with_logits(z, o.double(), reduction="mean")
KL.CharbonnierLoss("mean")(x, y)
KL.FocalLoss(0.5, reduction="mean")(z, k)
KL.psnr_loss(x, y, 1.0)
KL.WelschLoss("sum")(x, y)
SL.DiceLoss("binary")(p, b)
SL.DiceLoss("multiclass")(z, k)
SL.DiceLoss("multiclass", ignore_index=255, log_loss=True, classes=[1, 3])(z, v)
SL.DiceLoss("multilabel")(z, o)
SL.FocalLoss("binary")(p, b)
SL.FocalLoss("multiclass", ignore_index=255)(z, v)
SL.FocalLoss("multilabel", 0.25, normalized=True)(z, o)
SL.JaccardLoss("binary")(p, b)
SL.JaccardLoss("multiclass")(z, k)
SL.JaccardLoss("multilabel", smooth=1.0)(z, o)
SL.LovaszLoss("binary")(p, b)
SL.LovaszLoss("multiclass", ignore_index=255)(z, v)
SL.LovaszLoss("multilabel")(z, o)
SL.MCCLoss()(g, b.double())
SL.SoftBCEWithLogitsLoss(smooth_factor=0.1)(p, b.double())
SL.SoftCrossEntropyLoss(smooth_factor=0.1, ignore_index=255)(z, v)
SL.TverskyLoss("binary", alpha=0.3, beta=0.7)(p, b)
SL.TverskyLoss("multiclass", gamma=2.0)(z, k)
"""
# A metric and its arguments. The oracle is the metric after an update with each image alone.
UPDATES = """
MI.MultiScaleStructuralSimilarityIndexMeasure(data_range=1.0, betas=(0.4, 0.6)), x, y
MI.PeakSignalNoiseRatio(1.0), x, y
MI.PeakSignalNoiseRatio(1.0, dim=(1, 2, 3)), x, y
MI.PeakSignalNoiseRatioWithBlockedEffect(1.0), g, d
MI.RelativeAverageSpectralError(), x, y
MI.RootMeanSquaredErrorUsingSlidingWindow(), x, y
MI.SpatialCorrelationCoefficient(), x, y
MI.SpectralAngleMapper(), x, y
MI.StructuralSimilarityIndexMeasure(data_range=1.0), x, y
MI.TotalVariation(), x
MI.TotalVariation("mean"), x
MI.UniversalImageQualityIndex(), x, y
MI.VisualInformationFidelity(), x.detach(), y
MS.DiceScore(5, average="macro"), o, u
MS.DiceScore(5, average="none", input_format="index", aggregation_level="global"), j, k
MS.GeneralizedDiceScore(5, per_class=True, input_format="index"), j, k
MS.HausdorffDistance(5), o, u
MS.MeanIoU(5, input_format="index"), j, k
MS.MeanIoU(per_class=True), o, u
M.Accuracy("binary"), p, b
M.Accuracy("multiclass", num_classes=5), z, k
M.Accuracy("multiclass", num_classes=5, average="macro", ignore_index=255), j, v
M.Accuracy("multilabel", num_labels=5), z, o
M.AUROC("binary"), g, b
M.AUROC("multiclass", num_classes=5, thresholds=9), z, k
M.AveragePrecision("binary", thresholds=9), g, b
M.AveragePrecision("multilabel", num_labels=5), z, o
M.CalibrationError("binary"), g, b
M.CalibrationError("multiclass", num_classes=5), z, k
M.CohenKappa("multiclass", num_classes=5), j, k
M.ConfusionMatrix("binary"), g, b
M.ConfusionMatrix("multiclass", num_classes=5, ignore_index=255), z, v
M.ConfusionMatrix("multilabel", num_labels=5), z, o
M.F1Score("binary", ignore_index=255), p[:, 0], v.where(v == 255, b[:, 0])
M.F1Score("multiclass", num_classes=5, average="none"), z, k
M.F1Score("multiclass", num_classes=5, average="macro", multidim_average="samplewise"), z, k
M.F1Score("multilabel", num_labels=5, average="macro"), z, o
M.HammingDistance("multilabel", num_labels=5), z, o
M.JaccardIndex("binary"), p, b
M.JaccardIndex("multiclass", num_classes=5, ignore_index=255), z, v
M.JaccardIndex("multilabel", num_labels=5), z, o
M.MatthewsCorrCoef("binary"), p, b
M.MeanAbsoluteError(), x, y
M.MeanAbsolutePercentageError(), x, y
M.MeanMetric(), x
M.MeanSquaredError(), x, y
M.MeanSquaredLogError(), x, y
M.Precision("multiclass", num_classes=5, average="weighted", top_k=2), z, k
M.Recall("multiclass", num_classes=5, average="macro"), j, k
M.Specificity("binary"), g, b
"""
# These span the batch in a way of their own. Only equal sizes have an oracle, the dense batch.
DENSE_ONLY = """
TI.peak_signal_noise_ratio_with_blocked_effect(g, d, 1.0)
TI.quality_with_no_reference(F.interpolate(x, scale_factor=2), x, F.interpolate(y, scale_factor=2))
TI.relative_average_spectral_error(x, y)
TI.root_mean_squared_error_using_sliding_window(x, y)
TI.spatial_correlation_coefficient(x, y)
TI.spatial_distortion_index(F.interpolate(x, scale_factor=2), x, F.interpolate(y, scale_factor=2))
TI.spectral_distortion_index(x, y)
MI.SpectralDistortionIndex()(x, y)
ssim(x, y)
KL.inverse_depth_smoothness_loss(g, x)
KL.HausdorffDTLoss()(z, k[:, None])
"""
# Parts of the calls that need H or W as an int, or that add up maps of different sizes.
REFUSED = """
    BlockedEffect blocked_effect dim=(1, get_stats HausdorffDT quality_with_no_reference
    RelativeAverage relative_average SlidingWindow sliding_window spatial_distortion subsample=2
"""
REFUSED_FOR_ONE_IMAGE = "SpectralDistortion spectral_distortion"


@functools.cache
def _libraries():
    import kornia
    import segmentation_models_pytorch as smp
    import torchmetrics as M
    import torchmetrics.functional.segmentation
    import torchmetrics.segmentation

    return {
        "KF": kornia.filters, "KL": kornia.losses, "SL": smp.losses, "SM": smp.metrics, "M": M,
        "MI": M.image, "MS": M.segmentation, "TF": M.functional, "TI": M.functional.image,
        "TS": M.functional.segmentation, "F": F, "torch": torch,
        "ssim": M.functional.image.structural_similarity_index_measure,
        "ms_ssim": M.functional.image.multiscale_structural_similarity_index_measure,
    }  # fmt: skip


def _image(size):
    """The operands for one image, as a dense batch of one."""
    x, g = (torch.rand(1, channels, *size).double() for channels in (3, 1))
    y, d = (0.7 * image + 0.3 * torch.rand_like(image) for image in (x, g))
    z, p = (torch.randn(1, channels, *size).double() for channels in (5, 1))
    k, b = torch.randint(5, (1, *size)), torch.randint(2, (1, 1, *size))
    j, v = k.where(g[:, 0] < 0.6, z.argmax(1)), k.where(d[:, 0] < 0.8, 255)
    o, u = (F.one_hot(labels, 5).movedim(-1, 1).contiguous() for labels in (j, k))
    kernels = torch.rand(1, 3, 3).double() + 0.5
    return {**dict(zip("xygdzpkbjvou", (x, y, g, d, z, p, k, b, j, v, o, u))), "kernels": kernels}


def _joined(images, join):
    names = [name for name in images[0] if name != "kernels"]
    joined = {name: join([image[name] for image in images]) for name in names}
    return {**joined, "kernels": torch.cat([image["kernels"] for image in images])}


def _evaluate(call, operands, mean=None):
    kernel = torch.arange(1.0, 10).double().view(1, 3, 3)
    shared = {"kernel": kernel, "w": kernel.flatten()[:5], "mean": mean}
    return eval(call, {**_libraries(), **operands, **shared})


def _updated(call, batches):
    metric = _evaluate(call, batches[0])[0]
    for step in (metric.update, metric):
        for operands in batches:
            step(*_evaluate(call, operands)[1:])
    return metric.compute()


def _whole(call, operands):
    return _updated(call, [operands]) if CALLS[call] is _update_each else _evaluate(call, operands)


def _alone(call, images, mean=None):
    return zip(*[leaves(_evaluate(call, image, mean)) for image in images])


def _each(call, images):
    return [_flat(parts) for parts in _alone(call, images)]


def _mean_of_images(call, images):
    return [torch.stack(parts).mean(0) for parts in _alone(call, images)]


def _mean_of_maps(call, images):
    return [_flat(parts).mean() for parts in _alone(call, images, "none")]


def _pooled(call, images):
    def one_row(parts):
        return torch.cat([part.flatten(-2) for part in parts], -1).unsqueeze(-2)

    return _evaluate(call, _joined(images, one_row))


def _update_each(call, images):
    return _updated(call, images)


def _flat(parts):
    return torch.cat([part.flatten() for part in parts])


CALLS = {
    call: oracle
    for lines, oracle in [
        (EACH, _each), (MEAN_OF_IMAGES, _mean_of_images), (MEAN_OF_MAPS, _mean_of_maps),
        (POOLED, _pooled), (UPDATES, _update_each), (DENSE_ONLY, None),
    ]
    for call in lines.strip().splitlines()
}  # fmt: skip


def _elements(result):
    flat = result.flatten()
    return (
        flat.to_padded().flatten() if isinstance(flat, RaggedBatch) else flat
    )  # Of one image, without N.


def _compare(call, actual, expected, inputs):
    for ours, wanted in zip(leaves(actual), leaves(expected), strict=True):
        ours, wanted = _elements(ours), wanted.flatten()
        # A few work in float32 whatever they are given, and one of those adds up in float64.
        is_double = wanted.dtype == torch.float64 and "SpatialCorrelation" not in call
        tolerance = 1e-9 if is_double else 1e-5
        assert (ours.dtype, ours.requires_grad) == (wanted.dtype, wanted.requires_grad)
        assert_close(ours, wanted, tolerance)
        if wanted.requires_grad:
            seed = torch.randn_like(wanted)
            grads = [
                torch.autograd.grad(y, inputs, seed, retain_graph=True, materialize_grads=True)
                for y in (ours, wanted)
            ]
            assert_close(*map(_flat, grads), tolerance)


@contextlib.contextmanager
def _in_float64():
    """The libraries call .float() and make float32 constants, which would round both sides."""
    torch.set_default_dtype(torch.float64)
    try:
        with mock.patch.object(torch.Tensor, "float", lambda x: x.double()):
            yield
    finally:
        torch.set_default_dtype(torch.float32)


@_in_float64()
def check(call, sizes):
    """Raises what the call raises, or an AssertionError if its result is wrong."""
    torch.manual_seed(0)
    images = [_image(size) for size in sizes]
    inputs = [image[name].requires_grad_() for image in images for name in "xgzp"]
    batch = _joined(images, lambda parts: RaggedBatch.from_images([part[0] for part in parts]))
    actual = _whole(call, batch)
    if len(set(sizes)) == 1:
        _compare(call, actual, _whole(call, _joined(images, torch.cat)), inputs)
    elif CALLS[call] is not None:
        _compare(call, actual, CALLS[call](call, images), inputs)


def verdict(call, sizes):
    try:
        check(call, sizes)
    except AssertionError:
        return "DIFFERS"
    except (RuntimeError, TypeError) as error:
        if "torchragged.per_image" in str(error):
            return "refused"
        return f"FAILS with {error!r:.120}"
    return "runs"


def expected_verdict(call, sizes):
    names = REFUSED + (REFUSED_FOR_ONE_IMAGE if len(sizes) == 1 else "")
    return "refused" if any(name in call for name in names.split()) else "runs"
