import pytest
import torch
from scipy import stats
from skimage.metrics import structural_similarity

from macsplat_ns.evaluation.metrics import average, image_metrics, intervals

EVERYTHING = torch.ones(48, 64, dtype=torch.bool)
LEFT_HALF = EVERYTHING & (torch.arange(64) < 32)


@pytest.fixture(scope="module")
def lpips(make_objective):
    return make_objective().lpips


@pytest.fixture
def photo():
    return 0.9 * torch.rand(48, 64, 3)


def test_an_error_of_a_tenth_with_half_the_pixels_masked(photo, lpips):
    metrics = image_metrics(photo + 0.1, photo, EVERYTHING, LEFT_HALF, lpips)
    assert [f"{metrics[f'psnr{mode}']:.2f}" for mode in ("", "_in_mask", "_blacked_out")] == ["20.00", "20.00", "23.01"]
    assert metrics["ssim_in_mask"] < metrics["ssim_blacked_out"] < 1
    assert metrics["lpips_in_mask"] > metrics["lpips_blacked_out"] > 0


def test_anonymised_pixels_count_neither_for_nor_against(photo, lpips):
    rendered = torch.where(LEFT_HALF[..., None], photo + 0.1, 0)
    metrics = image_metrics(rendered, photo, LEFT_HALF, LEFT_HALF, lpips)
    assert metrics["psnr"] == pytest.approx(20, abs=1e-4)
    assert metrics["ssim"] == metrics["ssim_in_mask"] < metrics["ssim_blacked_out"]


def test_an_empty_mask_gives_no_masked_metrics(photo, lpips):
    assert image_metrics(photo, photo, EVERYTHING, ~EVERYTHING, lpips).keys() == {
        "psnr",
        "ssim",
        "lpips",
        "visible_share",
    }


def test_ssim_is_scikit_images_and_lpips_is_its_authors(photo, lpips):
    noisy = 0.7 * photo + 0.2 * torch.rand_like(photo)
    metrics = image_metrics(noisy, photo, EVERYTHING, EVERYTHING, lpips)
    options = {"channel_axis": 2, "data_range": 1, "gaussian_weights": True, "use_sample_covariance": False}
    assert metrics["ssim"] == pytest.approx(structural_similarity(noisy.numpy(), photo.numpy(), **options), abs=1e-5)
    theirs = lpips.metric(noisy.permute(2, 0, 1)[None], photo.permute(2, 0, 1)[None], normalize=True).item()
    assert [metrics["lpips"], lpips(noisy[None], photo[None]).item()] == pytest.approx([theirs] * 2, rel=1e-4)


def test_a_figure_is_averaged_over_the_samples_that_have_it():
    rows = [{"psnr": 20.0}, {"psnr": 24.0, "match_precision": 0.5}]
    assert average(rows, with_spread=True) == {
        "psnr": 22,
        "psnr_std": 2,
        "match_precision": 0.5,
        "match_precision_std": 0,
    }


def test_intervals_count_scenes_and_not_samples():
    means = [18.0, 20.0, 25.0]
    scenes = [[{"psnr": mean - 1}, {"psnr": mean + 1}] * 50 for mean in means]
    low, high = stats.t.interval(0.95, 2, scale=stats.sem(means))
    assert intervals(scenes) == {"psnr": pytest.approx((high - low) / 2)}
    assert intervals(scenes[:1]) == {}
