"""Whatever happens to a folder, it gives the right numbers or a refusal, and loses no result.

For a longer search, set ESPJAX_HISTORIES to a number of histories, such as 300.
"""

import contextlib
import functools
import itertools
import os
import shutil
import signal
import tempfile
from pathlib import Path
from unittest import mock

import jax
import numpy as np
import pandas as pd
import pytest
from hypothesis import HealthCheck, Phase, note, settings, stateful
from hypothesis import strategies as st
from sweeping import HARMS, contents, weights

import espjax
from espjax import analysis
from espjax.errors import EspjaxError, StoreError
from espjax.store.folder import Folder
from espjax.store.status import run_states
from espjax.training.machine import Machine

RATE, OTHER_RATE = 1e-3, 1e-2
STEPS, SEEDS = (80, 160, 240), (4, 8)


class Killed(BaseException):
    pass


class History(stateful.RuleBasedStateMachine):
    def __init__(self, train, clean, parent):
        super().__init__()
        self.train, self.clean, self.parent = train, clean, Path(tempfile.mkdtemp(dir=parent))
        self.names = (self.parent / f"r{number}" for number in itertools.count())
        self.path = next(self.names)
        self.results = {}  # of each seed, the budgets at which it was seen finished
        self.harmed = False  # by damage that is not refused, such as to a checkpoint

    # Choices are uniform. Those of hypothesis favour a few plain values, and seldom get far.
    @stateful.initialize(random=st.randoms(use_true_random=True))
    def begin(self, random):
        self.random, steps, keep = random, random.choice(STEPS[:2]), random.random() < 0.85
        self.last = {"rate": RATE, "steps": steps, "seeds": 4, "keep_buffer": keep}
        assert self.command(self.last, calm=random.random() < 0.7)

    @stateful.rule()
    def repeat(self):
        assert self.command(self.last) or self.harmed

    @stateful.rule()
    def raise_or_lower(self):
        choose = self.random.choice
        self.command(self.last | {"steps": choose(STEPS), "seeds": choose(SEEDS)})

    @stateful.rule()
    def raise_steps(self):
        self.command(self.last | {"steps": min(self.last["steps"] + STEPS[0], STEPS[-1])})

    @stateful.precondition(lambda self: self.results and not self.harmed)
    @stateful.rule()
    def take_back(self):
        """To the largest budget that finished, which is allowed if all can reach it."""
        ends = {budgets[-1] for budgets in self.results.values()}
        accepted = self.command(self.last | {"steps": max(ends), "seeds": 4})
        assert accepted or len(ends) > 1

    @stateful.precondition(lambda self: self.results)
    @stateful.rule()
    def rename_and_change_a_setting(self):
        self.rename()
        assert not self.command(self.last | {"rate": OTHER_RATE}, calm=True)

    def rename(self):
        self.path = self.path.rename(next(self.names))

    @stateful.precondition(lambda self: list(self.path.glob("waves/??????/runs.json")))
    @stateful.rule()
    def damage(self):
        patterns = "curves.csv", "plan.json", "waves/??????", "waves/??????/*.*"
        paths = sorted(path for pattern in patterns for path in self.path.glob(pattern))
        path, harm = self.random.choice(paths), self.random.choice(HARMS)
        note(f"{harm.__name__} {path}")
        foreign = self.clean(OTHER_RATE, (self.last["steps"],))[0] / path.relative_to(self.path)
        copy = shutil.copytree(self.path, next(self.names))
        wave = next((each for each in (path, path.parent) if each.name.isdecimal()), None)
        with contextlib.suppress(IsADirectoryError, FileNotFoundError):
            harm(path, foreign)
        try:
            espjax.load(self.path)
        except StoreError:
            assert not self.command(self.last, calm=True)
            for read in (analysis.collect, lambda path: run_states(Folder(path))):
                with pytest.raises(StoreError):
                    read(self.path)
            if wave is None or self.random.random() < 0.4:
                self.path = copy
                return
            shutil.rmtree(wave, ignore_errors=True)  # as the message advises
            (self.path / "curves.csv").unlink(missing_ok=True)
        self.harmed = True
        if wave and not (wave / "finished.json").exists():  # its runs are to be trained again
            first = int(wave.name)
            held = next(w.runs for w in Folder(copy).plan().waves if w.runs[0] == first)
            self.results = {seed: ends for seed, ends in self.results.items() if seed not in held}

    @stateful.precondition(lambda self: self.results)
    @stateful.rule()
    def report(self):
        runs = espjax.load(self.path)
        final = runs.final[~runs.final["run"].isin(runs.unfinished)]
        scores = analysis.collect(self.path).runs.set_index("seed")["score"].dropna()
        assert scores.to_dict() == final.set_index("seed")["eval_return"].to_dict()

    @stateful.invariant()
    def numbers_are_right_and_none_is_lost(self):
        if not (self.path / "plan.json").exists():
            assert not self.results
            return
        runs = espjax.load(self.path)
        assert self.results.keys() <= set(runs.ids)  # a run's id is its seed
        for index, run in enumerate(runs.ids):
            budgets = (*runs.plan.lengthened(run), runs.plan.budget(run))
            _, curves, states = self.clean(RATE, budgets)
            # A folder has `lengthened_from` if any of its seeds was lengthened.
            found, expected = (
                c.loc[c["run"] == run, c.columns != "lengthened_from"].reset_index(drop=True)
                for c in (runs.curves, curves)
            )
            if len(found):
                pd.testing.assert_frame_equal(found, expected[: len(found)], check_exact=True)
            ends = self.results.get(run, ())
            assert budgets[: len(ends)] == ends and set(ends) <= set(found["step"])
            if run not in runs.unfinished:
                assert len(found) == len(expected)
                ends = self.results[run] = budgets
            for step in ends if run % 4 == 0 else ():  # one of each vmap
                np.testing.assert_equal(weights([runs.at(index, step)]), states[run, step])

    def command(self, command, calm=False):
        """Whether it was accepted. A refusal changes nothing."""
        # Trouble comes at a numbered change to a file, or at a numbered evaluation.
        kinds = [("", 1), ("", 1), ("kill", 5), ("kill", 20), ("interrupt", 3), ("rename", 3)]
        kind, limit = kinds[0] if calm else self.random.choice(kinds)
        number = self.random.randrange(limit)
        note(f"{command} {kind} {number}")
        before, path = contents(self.parent), self.path
        try:
            with self.troubled(kind, number) as callback:
                runs = self.train(path, **command, callback=callback, checkpoint_seconds=0)
        except (Killed, KeyboardInterrupt):
            pass
        except EspjaxError as error:
            if self.path == path:
                assert contents(self.parent) == before or self.harmed, error
                return False
            assert "renamed" in str(error) and not path.exists()
        else:
            assert not runs.unfinished and set(runs.final["step"]) == {command["steps"]}
            assert runs[0].experiment.agent.learning_rate == command["rate"]
            pd.testing.assert_frame_equal(
                pd.read_csv(path / "curves.csv"), espjax.load(path).curves
            )
        self.last = command
        return True

    @contextlib.contextmanager
    def troubled(self, kind, number):
        def dying(change):
            def changed(*arguments, **options):
                if kind == "kill" and next(count) >= number:
                    raise Killed
                return change(*arguments, **options)

            return changed

        def callback(_):
            if kind in ("interrupt", "rename") and next(count) == number:
                self.rename() if kind == "rename" else signal.raise_signal(signal.SIGINT)

        count = itertools.count()
        changes = {name: dying(getattr(Path, name)) for name in ("replace", "rename", "unlink")}
        with mock.patch.multiple(Path, **changes):
            yield callback


@pytest.mark.cpu_only
def test_any_history_gives_the_right_numbers_or_a_refusal(tiny, tmp_path, monkeypatch):
    def train(path, rate, seeds, **options):
        experiment = base.set({"agent.learning_rate": rate})
        return espjax.train(experiment, seeds, out=path, progress=False, **options)

    @functools.cache
    def clean(rate, budgets):
        """The folder, curves and weights of eight seeds with these budgets, and no trouble."""
        path = tmp_path / f"{rate}-{budgets}"
        for steps in budgets:
            runs = train(path, rate, 8, steps=steps, keep_buffer=True)
        kept = itertools.product((0, 4), budgets)
        return path, runs.curves, {at: weights([runs.at(*at)]) for at in kept}

    base = tiny().set({"loop.snapshots": 1})
    monkeypatch.setattr(Machine, "local", lambda: Machine((jax.devices()[0],), 1))  # vmaps of four
    monkeypatch.setattr(os, "fsync", lambda _: None)
    search = settings(
        max_examples=int(os.environ.get("ESPJAX_HISTORIES", "12")),
        stateful_step_count=10,
        derandomize=True,
        database=None,
        deadline=None,
        phases=[Phase.generate],  # a history is short enough to read as it is
        suppress_health_check=list(HealthCheck),
    )
    stateful.run_state_machine_as_test(lambda: History(train, clean, tmp_path), settings=search)
