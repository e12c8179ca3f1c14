"""What `Tune` promises in a plain loop."""

import io
import random
from contextlib import nullcontext
from functools import partial

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.profiler import ProfilerActivity, profile
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

import setpoint as sp
from tests.stacks.ranks import on_two_ranks

STEPS = 45  # three moves of a weight


def truth(x):
    return x[:, :3].sin()


class Run:
    """The main term has biased labels. `helps` has true ones, and `harms` is further off still."""

    def __init__(self, rules=None, layers=(), dtype=torch.float64, wrap=lambda model: model):
        torch.manual_seed(0)
        self.model = nn.Sequential(nn.Linear(4, 16), *layers, nn.Tanh(), nn.Linear(16, 3)).to(dtype)
        self.held_out, self.wrapped = torch.randn(64, 4).to(dtype), wrap(self.model)
        self.objective = sp.Objective({"fit": 1.0} | (rules or {"helps": sp.Tune()}))
        self.optimizer = torch.optim.SGD(self.model.parameters(), lr=0.05)
        self.validated_at = []

    def validation(self):
        self.validated_at.append(self.steps)
        return F.mse_loss(self.wrapped(self.held_out), truth(self.held_out))

    @property
    def steps(self):
        return self.objective.report().steps

    def terms(self, x):
        pred = self.wrapped(x)
        biases = {"fit": 0.5, "helps": 0.0, "harms": 3.0, "goal": 0.2}
        return {name: F.mse_loss(pred, truth(x) + biases[name]) for name in self.objective.weights}

    def train(self, steps=STEPS, parts=1, rows=slice(None), context=nullcontext):
        """Returns the weights after each step, (steps, terms)."""
        weights, first = [], self.steps
        for step in range(first, first + steps):
            batch = torch.randn(32, 4, generator=torch.Generator().manual_seed(step))
            self.optimizer.zero_grad()
            for x in batch.to(self.held_out)[rows].chunk(parts):
                with context():
                    loss = self.objective(self.terms(x), validation=self.validation)
                (loss / parts).backward()
            self.optimizer.step()
            self.objective.step()
            weights.append(list(self.objective.weights.values()))
        return torch.tensor(weights, dtype=torch.float64)


def test_beside_a_goal_it_raises_what_helps_and_the_report_names_what_only_harms():
    run = Run({"helps": sp.Tune(), "harms": sp.Tune(), "goal": sp.AtMost(0.2)})
    weights = run.train(240)
    assert weights[-1, 1] > 3 * weights[10, 1] > 0 and weights[-1, 2] < weights[10, 2] / 10
    assert (weights[:, 0] == 1).all()
    plain = Run({"helps": 0.0})
    plain.train(240)
    assert run.validation() < plain.validation() / 3

    report = run.objective.report()
    assert report["goal"].value < 0.2 and weights[:, 3].max() > 0
    assert "only harms" in report["harms"].advice and "harms" not in report["helps"].advice
    shown = report["helps"].advice.partition("each quarter of the run: ")[2].rstrip(".").split(", ")
    expected = [part.mean().item() for part in weights[weights[:, 1] > 0, 1].chunk(4)]
    assert list(map(float, shown)) == pytest.approx(expected, rel=0.15)
    assert "only harms" in " ".join(str(report).split())


@pytest.mark.parametrize("factor", [0.0, float("nan")])
def test_a_validation_loss_with_no_direction_gives_no_weight_and_the_report_says_so(factor):
    run = Run({"harms": sp.Tune()})
    sound = run.validation
    run.validation = lambda: factor * sound()
    assert not run.train()[:, 1].any()
    assert "has had no weight" in run.objective.report()["harms"].advice


def test_held_out_batches_differ_by_step_and_not_by_the_trainings_random_state():
    def draws(seed):
        run, seen = Run(), []
        sound = run.validation
        run.validation = lambda: seen.append((torch.rand(()).item(), random.random())) or sound()
        torch.manual_seed(seed)
        run.train()
        return seen

    assert draws(1) == draws(2) and len(set(draws(1))) == 8


def test_validation_is_called_only_on_the_steps_that_are_measured():
    run = Run()
    run.train()
    assert run.validated_at == [0, 1, 2, 4, 8, 14, 28, 42]


def test_a_rule_reads_the_cosine_that_autograd_gives():
    class Recorded(sp.Tune):
        def update(self, state, reading):
            cosines.append(reading.term_cosine.item())
            return {}

    def gradient(loss):
        return nn.utils.parameters_to_vector(torch.autograd.grad(loss, run.model.parameters()))

    run, cosines = Run({"harms": Recorded()}), []
    x = torch.randn(32, 4, dtype=torch.float64)
    expected = F.cosine_similarity(gradient(run.terms(x)["harms"]), gradient(run.validation()), 0)
    for _ in range(2):
        run.objective(run.terms(x), validation=run.validation)
        run.objective.step()
    assert cosines[0] == pytest.approx(expected.item())


@pytest.mark.parametrize(
    ("make", "error", "message"),
    [
        (lambda run: None, TypeError, "'helps' follows a validation loss, got NoneType"),
        (lambda run: run.validation(), TypeError, "must be a function.*got Tensor"),
        (lambda run: torch.no_grad()(run.validation), ValueError, "with its graph, got tensor"),
        (lambda run: lambda: run.validation().item(), ValueError, "with its graph, got 0"),
        (lambda run: lambda: run.model(run.held_out), ValueError, "one loss"),
        (lambda run: Run().validation, ValueError, "does not depend on what is trained"),
    ],
)
def test_a_bad_validation_gets_its_remedy_and_records_nothing(make, error, message):
    run = Run()
    with pytest.raises(error, match=f"(?s){message}.*Pass validation=lambda"):
        run.objective(run.terms(run.held_out), validation=make(run))
    assert torch.equal(run.train(16), Run().train(16))


def test_a_missing_validation_is_refused_before_start_but_not_in_evaluation():
    run = Run({"helps": sp.Tune(start=100)})
    with torch.no_grad():
        run.objective(run.terms(run.held_out))
    with pytest.raises(TypeError, match="validation must be a function"):
        run.objective(run.terms(run.held_out))


def test_behind_a_checkpoint_it_needs_the_layers_after_it():
    def checkpointed(model):
        return lambda x: model[-1](checkpoint(model[:-1], x, use_reentrant=False))

    run = Run(wrap=checkpointed)
    with pytest.raises(RuntimeError, match="pass the layers that come after it as `at`"):
        run.train(1)
    for _ in range(5):
        run.objective(run.terms(run.held_out), at=run.model[-1], validation=run.validation)
        run.objective.step()
    assert run.objective.weights["helps"] > 0


def test_gradients_batch_norm_and_random_streams_are_those_of_a_run_that_never_validates():
    def outcome(rule):
        random.seed(0)
        np.random.seed(0)
        run = Run({"helps": rule}, [nn.BatchNorm1d(16), nn.Dropout(0.3)])
        validation = run.validation
        run.validation = lambda: (random.random() + np.random.rand()) * validation()
        weights = run.train(20)[:, 1].tolist()
        gradients = [x.grad for x in run.model.parameters()]
        draws = torch.rand(()).item(), random.random(), np.random.rand()
        return weights, (run.model.state_dict(), gradients, draws)

    weights, tuned = outcome(sp.Tune())
    _, replayed = outcome(sp.Weight(lambda step: [0.0, *weights][step]))
    assert weights[-1] > 0
    assert_close(tuned, replayed, rtol=0, atol=0)


def test_four_micro_batches_equal_one_batch():
    assert_close(Run().train(parts=4), Run().train())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_autocast_gives_nearly_the_same_weights(dtype):
    mixed = Run(dtype=torch.float32).train(context=partial(torch.autocast, "cpu", dtype))
    assert_close(mixed, Run().train(), rtol=0.05, atol=0)


@pytest.mark.parametrize("stop", [1, 15, 20])
def test_a_checkpoint_resumes_exactly(stop):
    def make():
        return Run({"helps": sp.Tune(), "goal": sp.AtMost(0.2)}, [nn.Dropout(0.1)])

    first, file = make(), io.BytesIO()
    first.train(stop)
    torch.save(
        [first.model.state_dict(), first.objective.state_dict(), torch.get_rng_state()], file
    )
    expected, resumed = first.train(30), make()
    model, objective, stream = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    resumed.model.load_state_dict(model)
    resumed.objective.load_state_dict(objective)
    torch.set_rng_state(stream)
    assert torch.equal(resumed.train(30), expected)


def train_a_rank(rank, folder):
    results = []
    for options in {}, {"find_unused_parameters": True}, {"static_graph": True}:
        run = Run(wrap=partial(DistributedDataParallel, **options))
        results.append(run.train(parts=2, rows=slice(16 * rank, 16 * rank + 16)))
    # DDP broadcasts buffers in its forward pass, which must not wait for a rank without the term.
    run = Run(layers=[nn.BatchNorm1d(16)], wrap=DistributedDataParallel)
    terms = run.terms
    run.terms = lambda x: terms(x) | ({"helps": None} if rank else {})
    torch.save([*results, run.train(16)], f"{folder}/{rank}.pt")


def test_two_ranks_equal_the_joined_batch(tmp_path):
    on_two_ranks(train_a_rank, tmp_path)
    first, second = (torch.load(tmp_path / f"{rank}.pt") for rank in range(2))
    assert_close(first, second, rtol=0, atol=0)
    assert_close(first[:3], [Run().train()] * 3)
    assert first[3][-1, 1] > 0


def test_memory_does_not_grow_with_the_model_times_the_terms():
    def bytes_used(terms, width):
        """The most that a measuring call holds at once, and the size of the checkpoint."""
        model, x, file = nn.Linear(width, width), torch.randn(2, width), io.BytesIO()
        objective = sp.Objective({"fit": 1.0} | {str(i): sp.Tune() for i in range(terms)})
        losses = dict(zip(objective.weights, model(x).square().mean(0), strict=False))
        with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as seen:
            objective(losses, validation=lambda: model(x).mean())
        changes = [x for x in seen.profiler.kineto_results.events() if x.name() == "[memory]"]
        held = np.cumsum([x.nbytes() for x in sorted(changes, key=lambda x: x.start_ns())])
        objective.step()
        torch.save(objective.state_dict(), file)
        return held.max(), file.tell()

    gradient = 4 * 700**2
    (one, _), (eight, saved) = bytes_used(1, 700), bytes_used(8, 700)
    assert gradient < one < 3.5 * gradient and eight < one + gradient / 2
    assert saved == bytes_used(8, 10)[1]
