"""Steps on windows and on batches of mixed shapes must be the steps of each whole photo by itself."""

import copy
import functools
import platform
from collections import Counter
from dataclasses import replace
from unittest import mock

import numpy as np
import pytest
import torch
from seeded import ultralytics_checkpoint

from advtools.attacks import replay, rounding
from advtools.attacks.aim import Aim
from advtools.attacks.attempt import Attempt
from advtools.attacks.direct import Goal, Hold, Merit
from advtools.attacks.fabricate import Fabricator
from advtools.attacks.lineup import Lineup
from advtools.attacks.phases import phases
from advtools.attacks.rules import Momentum
from advtools.attacks.view import View, centred
from advtools.files import images
from advtools.models.contract import Candidates
from advtools.models.detections import Detections
from advtools.models.load import load
from advtools.models.locate import locate
from advtools.models.passes import Passes
from advtools.models.quick import firming, rebuild
from advtools.models.scoring import body, predictor
from advtools.models.surroundings import POOLED, Surrounded, during, reach
from advtools.models.yolo import Yolo
from advtools.settings import Fabrication

on_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


@pytest.fixture(scope="module", params=["yolov8n", "classic"])
def source(request, tmp_path_factory):
    if request.param == "classic":
        return locate(request.getfixturevalue("assets") / "models/yolov5n.pt")
    return locate(ultralytics_checkpoint(tmp_path_factory.mktemp("weights"), request.param))


@pytest.fixture(scope="module")
def model(source):
    """In float32, so that a difference is a fault and no rounding."""
    model = copy.deepcopy(load(source))
    vars(model).pop("quick", None)
    model.fast = False
    with model.exact():
        yield model


@pytest.fixture
def photos(bus):
    """Unscaled, enlarged and shrunk; two on one canvas; one upright."""
    return [bus[200:680, :640], bus[200:627, :640], bus[200:625, 100:740], bus[300:675, :500], bus[200:1000, 100:700]]


def lined_up(model, photos, margin):
    aim = Aim(Fabrication(box=(0.5, 0.05, 0.9, 0.45)), [model], ["person"])
    scene = Fabricator(aim, [], 2).scene
    return aim, Lineup([scene(photo.shape[:2], margin) for photo in photos])


def test_the_rebuilt_network_gives_the_same_candidates(model, photos):
    canvas = model.canvases(photos[:1])
    plain, quick = (model.candidates(canvas, fast=fast) for fast in (False, True))
    torch.testing.assert_close(quick.boxes, plain.boxes, atol=0.05, rtol=1e-3)
    torch.testing.assert_close(quick.log_conf(), plain.log_conf(), atol=1e-2, rtol=0)
    near = model.candidates(canvas, canvas.new_tensor([10, 10, 90, 90]), fast=True)
    torch.testing.assert_close(near.log_conf().topk(30).values, plain.log_conf().topk(30).values, atol=1e-2, rtol=0)


def test_bfloat16_tells_every_level_apart():
    conv = torch.nn.Conv2d(3, 1, 6, 2, 2, bias=False).requires_grad_(False)
    conv.weight.zero_()[0, 0, 2, 2] = 255
    rebuild(stem := torch.nn.Sequential(conv))
    levels = torch.arange(256.0)
    assert stem.bfloat16()((levels / 255).view(-1, 1, 1, 1).expand(-1, 3, 2, 2)).flatten().tolist() == levels.tolist()


@pytest.mark.parametrize("steps", [1, 71, 200, 2000])
@pytest.mark.parametrize("method", ["direct", "tfa"])
def test_a_photo_that_resists_takes_just_the_steps_allowed(model, method, steps):
    attempt, taken = Attempt(None, None, [], [], None, rank=(0, 0)), []
    for phase in phases(Aim(Fabrication(method=method, eps=1, steps=steps), [model], ["person"])):
        if allowed := attempt.allowed(phase):
            attempt.steps += allowed
            taken.append(phase)
    assert attempt.steps == steps and not any(phase.placed_only for phase in taken)
    # TFA's loss is the same in every phase, so a restart would only repeat itself.
    assert any(phase.fresh for phase in taken) == (method == "direct" and steps >= 200)


def test_steps_that_one_phase_leaves_go_to_the_next(model):
    _, window, spot, *_ = phases(Aim(Fabrication(steps=7), [model], ["person"]))
    attempt = Attempt(None, None, [], [], None, steps=4)
    assert attempt.allowed(window) == 3
    attempt.steps, attempt.rank = 5, (2, -1)
    assert (attempt.allowed(window), attempt.allowed(spot)) == (0, 2)
    attempt.rank = (2, 0)
    assert attempt.allowed(spot) == 0


def test_a_window_without_the_wanted_box_only_holds(model, photos):
    photo, wanted = photos[0], np.array([500.0, 20, 620, 140])
    far, near = (
        View(model, photo.shape[:2], centred(box, np.full(2, 0.25))) for box in (np.array([0, 400, 50, 480]), wanted)
    )
    boxes = torch.tensor([[[0.0, 0, 50, 50]] * 30] * 2, device=model.device)
    nothing = Candidates(boxes, boxes.new_full((2, 30, 3), -9))
    goal = Goal(0, torch.stack([view.boxes(wanted) for view in (far, near)])[:, None], 0.5)
    hold = Hold([far, near], [Detections()] * 2, [wanted] * 2, 0.5)
    loss, ready = hold.loss(nothing, torch.arange(2, device=model.device), goal)
    assert loss[0] == 0 < loss[1] and ready.tolist() == [True, False]


@pytest.fixture(scope="module")
def after_phases(assets):
    """Ten real photos' attempts after the first so many phases, and how often each was checked."""
    model = load(locate(assets / "models/yolov5n.pt"))
    photos = [images.decode(path.read_bytes()) for path in sorted((assets / "data/coco-fit/images").iterdir())[:10]]
    surveys = [[own] for own in model.predictor(True).survey(photos)]

    @functools.cache
    def run(count, steps=None):
        fabricate = Fabricator(Aim(Fabrication(eps=4, steps=steps), [model], ["cat"]), [model.predictor(True)], 1)
        del fabricate.phases[count:]
        assert not any(phase.whole for phase in fabricate.phases)
        with mock.patch.object(fabricate, "_referee", wraps=fabricate._referee) as referee:
            attempts = fabricate(photos, surveys, [np.random.default_rng(0)] * 10)
        return attempts, Counter(id(attempt) for call in referee.call_args_list for attempt in call.args[0])

    return run


def test_a_window_is_checked_once_and_only_the_unplaced_go_on_to_the_wider(after_phases):
    (first, checks), (second, _) = after_phases(1), after_phases(2)
    assert [checks[id(own)] for own in first] == [1] * 10
    assert [b.steps > a.steps for a, b in zip(first, second)] == [own.rank[0] < 2 for own in first]


def test_a_photo_with_no_step_left_is_not_checked(after_phases):
    attempts, checks = after_phases(2, steps=1)
    assert not checks
    assert all(np.abs(own.photo.astype(int) - own.victim.photo).max() == 4 for own in attempts)


def test_spots_mend_what_the_windows_disturbed(after_phases):
    before, after = (-sum(own.rank[1] for own in after_phases(count)[0]) for count in (2, 4))
    assert after < before


@pytest.mark.parametrize("level", [0, 1])
def test_a_seat_means_one_level_and_its_cells_at_a_point(model, photos, level):
    canvas = model.canvases(photos[:1])
    points = canvas.new_tensor([[80.0, 208], [272, 48]])
    rows = model.level_candidates(canvas.shape[:1:-1], level, points)
    boxes = model.candidates(canvas).boxes[0]
    first, end = [(-1, 0), (-5, -1)][level]  # each level has a quarter of the cells of the one before
    assert rows.sort().values.tolist() == [list(range(first * len(boxes) // 21, end * len(boxes) // 21))] * 2
    assert (boxes[rows[:, 0]].unflatten(1, (2, 2)).mean(1) - points).abs().max() < 32


def test_a_contest_goes_on_with_its_best_runs(model, photos):
    photo, scorer = photos[0][:64], model.predictor()
    fabricate = Fabricator(Aim(Fabrication(eps=1, conf=0.99), [model], [model.spec.names[-1]]), [scorer], 1)
    contest = [replace(phase, steps=1) for phase in fabricate.phases if phase.round in (0, 1)]
    fabricate.phases = contest[15:18] + [replace(phase, steps=2) for phase in contest if phase.place in (0, 1)]
    (attempt,) = fabricate([photo], [scorer.survey([photo])], [np.random.default_rng(0)])
    heats, finals = sorted(attempt.rounds[0], key=lambda run: run.loss), attempt.rounds[1]
    assert len({run.seat for run in heats}) == 3 and attempt.steps == 7
    assert [run.seat for run in finals] == [run.seat for run in heats[:2]]
    assert all(final.loss <= heat.loss + 1e-3 for final, heat in zip(finals, heats))


def test_the_winning_seat_starts_afresh_by_several_routes_through_the_real_resizing(model, photos):
    photo, scorer = photos[0][:48, :500], model.predictor()
    fabricate = Fabricator(Aim(Fabrication(eps=1, conf=0.99), [model], [model.spec.names[-1]]), [scorer], 1)
    heats = [phase for phase in fabricate.phases if phase.round == 0]
    routes = [replace(phase, round=1) for phase in fabricate.phases if phase.round and phase.fresh]
    fabricate.phases = [replace(phase, steps=1) for phase in heats[15:18] + routes]
    with mock.patch.object(rounding, "real_canvas", wraps=rounding.real_canvas) as real:
        (attempt,) = fabricate([photo], [scorer.survey([photo])], [np.random.default_rng(0)])
    assert {run.seat for run in attempt.rounds[1]} == {min(attempt.rounds[0], key=lambda run: run.loss).seat}
    assert len({run.loss for run in attempt.rounds[1]}) > 2
    assert real.call_count == 2 * attempt.steps  # before each phase's one step, and after it
    ((low, high),) = real.call_args.args[2]
    assert np.array_equal([low, high], [photo.clip(1) - 1, photo.clip(0, 254) + 1])


@pytest.mark.parametrize("by_class", [-0.5, 0, 0.75])
def test_weight_moves_from_objectness_to_the_class(by_class):
    logits, objectness = torch.full((1, 1, 1), -4.0, requires_grad=True), torch.full((1, 1), -4.0, requires_grad=True)
    box = torch.tensor([0.0, 0, 9, 9])
    loss, _ = Goal(0, box, 0.5, Merit(by_class=by_class)).loss(Candidates(box[None, None], logits, objectness))
    of_class, of_object = torch.autograd.grad(loss, [logits, objectness])
    assert (of_class / of_object).item() == pytest.approx((1 + by_class) / (1 - by_class))


def test_slopes_that_have_firmed_are_the_true_ones(model, photos):
    def gradient(fast):
        canvas = model.canvases(photos[:1]).requires_grad_()
        return torch.autograd.grad(model.candidates(canvas, fast=fast).log_conf(0).mean(), canvas)[0]

    true, errors = gradient(False), []
    for share in (0.0, 1.0):
        with firming(torch.tensor(share, device=model.device)):
            errors.append((gradient(True) - true).norm() / true.norm())
    assert errors[1] < 0.02 < 0.2 < errors[0]


@pytest.mark.parametrize("level", [-500, -20, 0, 20, 500])
def test_pooling_hands_on_its_gradient_whatever_the_level_of_its_features(level):
    features = (torch.randn(1, 2, 9, 9, generator=torch.Generator().manual_seed(0)) + level).requires_grad_()
    with during("surround", lambda layer, wider: wider):
        pooled = Surrounded(torch.nn.MaxPool2d(5, 1, 2))(features)
    assert torch.equal(pooled, torch.max_pool2d(features, 5, 1))
    assert torch.autograd.grad(pooled.mean(), features)[0].sum().item() == pytest.approx(POOLED, rel=1e-3)


def maps_of(predictor, photos):
    return [maps for _, maps in predictor.survey(photos)]


def test_onnx_runtime_gives_the_maps_that_torch_does(source, photos):
    plain, *mapped = (
        predictor(source, backend, "cpu", maps=maps).survey(photos[:2], 0.05)
        for backend, maps in (("onnx", False), ("onnx", True), ("torch", True))
    )
    for (expected, none), (found, ours), (_, theirs) in zip(plain, *mapped, strict=True):
        assert found.to_json() == expected.to_json() and not none
        assert len(ours) > 10
        for pair in zip(ours, theirs, strict=True):
            np.testing.assert_allclose(*pair, atol=5e-3, rtol=1e-3)


@pytest.mark.parametrize("source", ["yolov8n", "yolov9t", "classic"], indirect=True)
def test_a_window_in_its_surroundings_has_the_features_of_the_whole(model, photos, monkeypatch):
    """Exactly so once the first layers have surroundings too."""
    monkeypatch.setattr(Yolo, "surrounded", lambda self: [layer for layer in self.body.modules() if reach(layer)])
    vars(model := copy.deepcopy(model)).pop("quick", None)
    _, lineup = lined_up(model, photos, 16)
    views, rows = lineup.views(0), [4, 0, 2, 3]
    assert len({view.size for view in views}) == 1 and all(view.cropped for view in views)
    windows = []
    for row in rows:
        left, top, right, bottom = views[row].window
        windows.append(model.canvases([photos[row]])[..., top:bottom, left:right])
    with lineup.surroundings(0, maps_of(model.predictor(True), photos)).around(torch.tensor(rows, device=model.device)):
        inside = model.run(torch.cat(windows), model.layers, False, fast=True)[0]
    for place, row in enumerate(rows):
        whole = model.run(model.canvases([photos[row]]), model.layers, False)[0]
        for layer, stride in zip(model.layers, model.strides):
            left, top, right, bottom = views[row].window // stride
            expected = whole[layer][0, :, top:bottom, left:right]
            torch.testing.assert_close(inside[layer][place], expected, atol=1e-4 * expected.abs().max(), rtol=1e-3)


def test_onnx_runtime_takes_the_step_that_torch_does(source, model, photos):
    if model.device.type != "cpu" or platform.machine() not in ("x86_64", "AMD64"):
        pytest.skip("only on an x86 CPU")
    passes = Passes.of(body(source))
    assert passes
    expected, (losses, moves) = stepper(model, photos)(), stepper(model, photos, own=passes)()
    torch.testing.assert_close(losses, expected[0], atol=2e-3, rtol=0)
    assert (moves - expected[1]).abs().mean() < 0.01 * moves.abs().mean()


@pytest.mark.parametrize("name", ["yolo11n", "yolo12n"])
def test_a_network_with_attention_keeps_its_steps_in_torch(tmp_path, name):
    source = locate(ultralytics_checkpoint(tmp_path, name))
    assert Passes.of(body(source)) is None and predictor(source, device="cpu", maps=True).maps


def stepper(model, photos, firms=0, own=None):
    aim, lineup = lined_up(model, photos, 16)
    clean = [model.predictor().detect(photo) for photo in photos]
    surroundings = lineup.surroundings(0, maps_of(model.predictor(True), photos), own)
    term = aim.term(0, lineup.views(0), True, clean, surroundings=surroundings)
    objective = aim.objective(lineup, [term], [np.random.default_rng(0)] * len(photos), firms)

    def step(shift=3):  # on the clean photo itself, pooling has ties that rounding decides
        """Each photo's loss, and the move that it leads to."""
        levels = (lineup.crop(photos) + shift).requires_grad_()
        loss, _ = objective(levels / 255, torch.arange(len(photos), device=model.device), shift)
        gradient = torch.autograd.grad(loss.sum(), levels)[0]
        return loss.detach(), Momentum(1, 4)(torch.zeros_like(levels), gradient, loss, [], 0, 9)

    return step


def test_a_step_does_not_depend_on_the_other_shapes_in_its_batch(model, photos):
    losses, moves = stepper(model, photos)()
    for photo, loss, move in zip(photos, losses, moves):
        own, (alone,) = stepper(model, [photo])()
        assert loss.item() == pytest.approx(own.item(), abs=2e-3)
        assert (move[:, : alone.shape[1], : alone.shape[2]] - alone).abs().mean() < 0.02 * alone.abs().mean()


def test_mixed_shapes_share_a_whole_canvas(model, photos):
    _, lineup = lined_up(model, photos[1:3], None)
    for (scene, (row,), part), expected in zip(
        lineup.split(lineup.crop(photos[1:3]) / 255, [0, 1]), model.canvases(photos[1:3])
    ):
        assert scene.shape == photos[1 + row].shape[:2]
        torch.testing.assert_close(scene.views[0].canvas(part, scene.region)[0], expected, atol=1.1 / 255, rtol=0)


def test_each_part_of_a_batch_hands_its_gradient_back_in_place(model, photos):
    _, lineup = lined_up(model, photos, 16)
    batch = lineup.crop(photos).requires_grad_()
    expected, total = torch.zeros_like(batch), 0
    for weight, (_, rows, part) in enumerate(lineup.split(batch, range(5)), 1):
        expected[rows, :, : part.shape[2], : part.shape[3]] = weight
        total = total + weight * part.sum()
    assert not expected.all() and torch.equal(torch.autograd.grad(total, batch)[0], expected)


def test_a_batch_is_scored_as_its_photos_are(model, photos):
    canvases = model.canvases(photos[1:3])
    conf = canvases.new_tensor(0.25)
    for canvas, together in zip(canvases, model.select_all(canvases, conf), strict=True):
        assert len(together[0])
        for ours, alone in zip(together, model.select(canvas[None], conf)):
            np.testing.assert_allclose(ours, alone.cpu(), atol=1e-2)


@on_gpu
@pytest.mark.parametrize("firms", [0, 6])
def test_a_replayed_step_is_the_plain_one(model, photos, monkeypatch, firms):
    step = stepper(model, photos, firms)
    replayed = [step(shift) for shift in range(1, replay.PLAIN_STEPS + 4)]
    assert replay._latest
    monkeypatch.setattr(replay, "MOST_PIXELS", 0)
    for shift, (losses, moves) in enumerate(replayed, 1):
        plain = step(shift)
        torch.testing.assert_close(losses, plain[0], atol=2e-3, rtol=0)
        assert (moves - plain[1]).abs().mean() < 0.02 * moves.abs().mean()
