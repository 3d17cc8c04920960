import numpy as np
import pytest
from scipy import stats
from skimage.metrics import structural_similarity
from toys import picture

from advtools.metrics.ap import average_precision
from advtools.metrics.ssim import similarity
from advtools.metrics.success import Fabricated, disturbed, judge, mean, rate
from advtools.models.detections import CROWD, Detections

A, B, WANTED = [0, 0, 10, 10], [20, 0, 30, 10], [50, 50, 70, 70]


def found(*rows):
    return Detections(
        np.reshape([row[1] for row in rows], (-1, 4)).astype(float),
        np.array([(*row, 0.9)[2] for row in rows]),
        [row[0] for row in rows],
    )


@pytest.mark.parametrize(
    ("count", "of", "low", "high"), [(9, 16, 0.3318, 0.7690), (0, 10, 0, 0.2775), (100, 100, 0.9630, 1)]
)
def test_wilson_intervals(count, of, low, high):
    assert (rate(count, of)["low"], rate(count, of)["high"]) == pytest.approx((low, high), abs=1e-4)


@pytest.mark.parametrize("count", [2, 3, 4, 9, 75, 1000])
def test_a_mean_has_students_interval(count):
    values = np.random.default_rng(count).normal(100, 1, count)
    low, high = stats.t.interval(0.95, count - 1, values.mean(), stats.sem(values))
    own = mean(values.tolist())
    assert (own["mean"] - own["low"], own["high"] - own["mean"]) == pytest.approx([(high - low) / 2] * 2, rel=3e-3)


def test_an_interval_holds_only_possible_values():
    own = mean([0.1, 0.99], most=1)
    assert (own["low"], own["high"]) == (0, 1)


@pytest.mark.parametrize(
    ("attacked", "expected"),
    [
        ([("dog", A)], Fabricated(False, False, 1, 0, 1, 0, 0)),
        ([("dog", A), ("cat", WANTED)], Fabricated(True, True, 1, 0, 1, 0, 0)),
        ([("cat", A)], Fabricated(True, False, 1, 1, 1, 1, 0)),
        ([("dog", A), ("dog", A), ("cat", WANTED), ("cat", B)], Fabricated(True, True, 1, 0, 1, 0, 2)),
    ],
)
def test_what_counts(attacked, expected):
    assert judge(found(("dog", A)), found(*attacked), "cat", np.array(WANTED)) == expected


def test_the_disturbed_are_those_lost_outside_the_box_and_all_new_ones_but_the_best_placed():
    stray = [80, 80, 90, 90]
    clean, attacked = found(("dog", A), ("cow", WANTED), ("dog", B)), found(("cat", stray), ("cat", WANTED), ("dog", B))
    assert disturbed(clean, attacked, "cat", np.array(WANTED)).tolist() == [A, stray]


@pytest.mark.parametrize(
    ("detected", "expected"),
    [
        ([], 0),
        ([("motor", A), ("motor", B)], 100),
        ([("motor", A)], 5100 / 101),
        ([("motor", WANTED, 0.99), ("motor", A), ("motor", B)], 100),
        ([("car", A)], 0),
    ],
)
def test_average_precision(detected, expected):
    truth = found(("motorbike", A), ("motorbike", B), ("motorbike", WANTED, CROWD))
    assert average_precision([truth, found()], [found(*detected), found()]) == pytest.approx(expected)


def test_there_is_no_precision_without_a_reference():
    assert average_precision([found()], [found(("cat", A))]) is None


def test_ssim_of_a_local_change_equals_the_whole_photos():
    clean, changed = picture(0), picture(0, patch=(9, 9, 9))
    whole, each = structural_similarity(
        clean, changed, channel_axis=2, gaussian_weights=True, use_sample_covariance=False, full=True
    )
    mask = (clean != changed).any(2)
    assert similarity(clean, changed, mask) == pytest.approx((whole, each[mask].mean()), abs=1e-4)
