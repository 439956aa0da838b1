import contextlib
import json
import pickle
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import espjax
from espjax.cli.common import parse_settings
from espjax.errors import InputError
from espjax.sweeps.api import SweepFile
from espjax.training.request import settings_data

HEAD = 'algorithm = "dqn"\nenv = "CartPole-v1"\n'
SAMPLE = HEAD + "[sample]\ncount = 3\n"
EXAMPLE = Path(__file__).parents[2] / "scripts/examples/sweep.toml"
seeded = settings(derandomize=True, deadline=None, database=None, max_examples=80)


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    path = tmp_path_factory.mktemp("sweep") / "sweep.toml"

    def request(text):
        path.write_bytes(text if isinstance(text, bytes) else text.encode())
        return SweepFile.read(path).request()

    return request


def test_a_setting_applies_to_the_algorithms_that_have_it(read):
    request = read("""
        algorithm = ["dqn", "ppo", "esp_dqn"]
        env = "CartPole-v1"
        seeds = [3, 5]
        [set]
        loop.batch_size = 48
        [grid]
        agent.epochs = [2, 3, 5]
        env.features = ["generic", "default"]
        [sample]
        count = 4
        agent.target_period = { uniform = [1, 1e6] }
    """)

    names = [experiment.name for experiment in request.resolved]
    assert names == ["dqn"] * 4 + ["ppo"] * 3 + ["esp_dqn"] * 8 and request.seeds == [3, 5]
    dqn, ppo, esp = request.resolved[:4], request.resolved[4:7], request.resolved[7:]
    assert {each.loop.batch_size for each in dqn + esp} == {48}
    assert [each.agent.epochs for each in ppo] == [2, 3, 5]
    assert [e.agent.target_period for e in esp] == [e.agent.target_period for e in dqn] * 2


def test_each_pair_starts_from_its_own_preset(read):
    request = read('algorithm = ["dqn", "ppo"]\nenv = ["CartPole-v1", "Acrobot-v1"]')
    pairs = [(a, e) for a in ("dqn", "ppo") for e in ("CartPole-v1", "Acrobot-v1")]
    expected = [settings_data(espjax.preset(*pair)) for pair in pairs]
    assert [settings_data(each) for each in request.resolved] == expected


def test_fixed_settings_need_only_suit_the_swept_ones(read):
    request = read(HEAD + "[set]\nloop.buffer_size = 16\n[grid]\nloop.batch_size = [4, 8]")
    assert [each.loop.batch_size for each in request.resolved] == [4, 8]


@pytest.mark.parametrize(
    "change",
    [
        lambda text: "\ufeff" + text,
        lambda text: text.replace("\n", "\r\n"),
        lambda text: text.replace("CartPole-v1", "cartpole-v1").replace('"dqn"', '"DQN"'),
        lambda text: text.replace("agent.learning_rate", '"agent.learning_rate"'),
        lambda text: text.replace("[grid]\nagent.", "[grid.agent]\n"),
        lambda text: text.replace("50_000", "5e4").replace("1e-3", '"0.001"'),
    ],
)
def test_other_spellings_of_a_file_mean_the_same(read, change):
    text = EXAMPLE.read_text()
    usual, other = read(text), read(change(text))
    assert change(text) != text
    assert (other.bases, other.configs, other.seeds) == (usual.bases, usual.configs, usual.seeds)


def test_a_file_is_read_from_beside_the_sweep_and_kept_with_it(tmp_path):
    (tmp_path / "text").mkdir()
    (tmp_path / "text/a.txt").write_bytes(b"\xef\xbb\xbfone\r\ntwo")
    tables = '[set]\nenv.a = "@text/a.txt"\n[grid]\nenv.b = ["@text/a.txt", "plain"]'
    (tmp_path / "s.toml").write_text(HEAD + tables)

    parsed = pickle.loads(pickle.dumps(SweepFile.read(tmp_path / "s.toml")))

    assert parsed.fixed == {"env.a": "one\ntwo"}
    assert parsed.space.grid == {"env.b": ["one\ntwo", "plain"]}


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("", "algorithm is missing"),
        (HEAD.encode("utf-16"), "line 1 is not UTF-8 text; open the file and save as UTF-8"),
        ((HEAD + "# café").encode("cp1252"), "line 3 is not UTF-8 text"),
        (HEAD + "steps = 100,000", "line 3.*no commas.*\n  'steps = 100,000'"),
        (HEAD + '[set]\nagent.hidden = "1,024"', "no thousands separator"),
        pytest.param(HEAD + "[set]\n" + "a." * 2000 + "a = 1", "nested|not valid", id="deep"),
        (HEAD + "seeds = ", "not valid TOML.*line 3|not valid TOML.*end of document"),
        (HEAD + "seed = 3", "did you mean 'seeds'"),
        (HEAD + "seeds = 0", "seeds=0"),
        (HEAD + "seeds = 1e9", "at most 1,000,000"),
        (HEAD + "seeds = [1, 1]", "Seed 1 is listed twice"),
        (HEAD + "steps = -1", "loop.steps=-1"),
        (HEAD + "steps = 900\n[set]\nloop.steps = 800", "both steps and loop.steps"),
        (HEAD + 'variant = "nonesuch"', "Unknown variant"),
        (HEAD + "agent.discount = 0.9", r"under \[set\]"),
        (HEAD.replace('"dqn"', "[]"), "is not a name"),
        (HEAD.replace('"dqn"', '"dqm"'), "did you mean 'dqn'"),
        (HEAD.replace('"dqn"', '["esp_dqn", "esp-dqn"]'), "listed twice"),
        (HEAD.replace("CartPole", "Pendulum"), "dqn on Pendulum-v1"),
        (HEAD + "[set]\nagent.discont = 0.9", "did you mean 'agent.discount'"),
        (HEAD + "[set]\nagent.epochs = 2", "Unknown setting 'agent.epochs'"),
        (HEAD + "[set]\nagent.discount = [0.9, 0.99]", "is not a number"),
        (HEAD + '[set]\nagent.discount = 0.9\n"agent.discount" = 0.8', "twice"),
        (HEAD + '[set]\nagent.discount = "@nowhere.txt"', "Cannot read .*nowhere.txt"),
        (HEAD + "[set]\nagent.discount = 0.9\n[grid]\nagent.discount = [0.8]", "set and swept"),
        (HEAD + "[grid]", "grid is empty"),
        (HEAD + "[grid]\nagent.discount = []", "empty list"),
        (HEAD + "[grid]\nagent.discount = 0.9", "put it in brackets"),
        (HEAD + "[grid]\nagent.hidden = [64, 64]", r"\[\[64, 64\], \[128\]\]"),
        (HEAD + "[grid]\nseeds = [1, 2]", "above the first"),
        (HEAD + "[sample]\nagent.discount = { uniform = [0, 1] }", "needs a count"),
        (SAMPLE, "draws no setting"),
        (SAMPLE + "agent.discount = [0.9, 0.99]", "needs a distribution"),
        (SAMPLE + "agent.discount = { loguniform = [0.1, 1] }", "did you mean 'log_uniform'"),
        (SAMPLE + "agent.discount = { log_uniform = [0, 1] }", "above 0"),
        (SAMPLE + "agent.discount = { uniform = [1, 0] }", "LOW below HIGH"),
        (SAMPLE + "agent.discount = { uniform = [0, 1], choice = [1] }", "swept twice"),
    ],
)
def test_a_bad_file_is_refused_with_its_cause(read, text, message):
    with pytest.raises(InputError, match=message):
        read(text)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("sweep nowhere.toml --out {out}", "Cannot read nowhere.toml"),
        ("sweep {file}", "--out DIR"),
        ("sweep {file} --out {out} --shard 1", "not I/N"),
        ("sweep {file} --out {out} --import ..", "not the name of a module"),
        ("sweep {file} --out {out} --coordinator 127.0.0.1:1", "needs --shard"),
        ("sweep {file} --out {out} --shard 0/2 --coordinator 127.0.0.1", "not HOST:PORT"),
        ("status {out}", "does not exist"),
        ("train dqn CartPole-v1 --out {out} --seeds 0", "seeds='0'"),
        ("train dqn CartPole-v1 --out {out} --seeds 1e9", "at most 1,000,000"),
        ("train dqn CartPole-v1 --out {out} --seeds 9-3", "rising range"),
        ("train dqn CartPole-v1 --out {out} --steps -1", "loop.steps='-1'"),
        ("train dqn CartPole-v1 --out {out} --steps 900 --set loop.steps=800", "give one"),
        ("train dqn CartPole-v1 --out {out} --set agent.discount", "not PATH=VALUE"),
    ],
)
def test_a_bad_command_is_refused_with_its_cause(cli, tmp_path, arguments, message):
    names = {"file": EXAMPLE, "out": tmp_path / "out"}
    result = cli(*(word.format(**names) for word in arguments.split()))
    assert result.code == 1 and message in result.text
    assert not (tmp_path / "out").exists()


def toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{toml(key)} = {toml(item)}" for key, item in value.items()) + "}"
    if isinstance(value, list):
        return f"[{', '.join(map(toml, value))}]"
    return json.dumps(value) if isinstance(value, str | bool) else str(value)


PATHS = st.sampled_from(sorted(espjax.preset("esp_dqn", "CartPole-v1").settings))
WORDS = st.sampled_from(["uniform", "log_uniform", "choice", "count", "none", "@", "true", "1e3"])
TEXT = WORDS | st.text(st.characters(codec="ascii", exclude_characters="@:"), max_size=6)
VALUES = st.recursive(
    st.integers(-2, 9) | st.integers() | st.floats() | st.booleans() | st.dates() | TEXT,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(WORDS, inner, max_size=2),
    max_leaves=5,
)


@settings(seeded, max_examples=300)
@given(st.sampled_from(["", "[set]", "[grid]", "[sample]\ncount = 2"]), st.data(), VALUES)
def test_any_value_anywhere_is_applied_or_refused(read, table, data, value):
    keys = PATHS if table else st.sampled_from(["seeds", "steps", "variant", "set", "sample"])
    text = f"{HEAD.replace('dqn', 'esp_dqn')}{table}\n{data.draw(keys)} = {toml(value)}"
    with contextlib.suppress(InputError):
        request = read(text)
        # What is accepted can be stored, and is the same when it is read again.
        stored = [list(entry) for entry in (*request.bases, *request.configs)]
        assert json.loads(json.dumps(stored)) == stored


@seeded
@given(st.integers(0, 300), st.integers(0, 9), st.binary(max_size=2))
def test_a_damaged_file_is_read_or_refused(read, start, length, inserted):
    data = EXAMPLE.read_bytes()
    with contextlib.suppress(InputError):
        assert read(data[:start] + inserted + data[start + length :]).resolved


@settings(seeded, max_examples=20)
@given(
    st.lists(st.floats(0, 1), min_size=1, max_size=4, unique=True),
    st.lists(
        st.lists(st.integers(1, 99), min_size=1, max_size=2),
        min_size=1,
        max_size=3,
        unique_by=tuple,
    ),
)
def test_a_grid_gives_each_combination_in_order(read, discounts, sizes):
    request = read(f"{HEAD}[grid]\nagent.discount = {discounts}\nagent.hidden = {sizes}")
    found = [(each.agent.discount, list(each.agent.hidden)) for each in request.resolved]
    assert found == [(discount, size) for discount in discounts for size in sizes]


@settings(seeded, max_examples=200)
@given(PATHS | TEXT, st.text(max_size=8).filter(lambda text: "@" not in text) | VALUES.map(toml))
def test_any_assignment_is_applied_or_refused(tiny, path, text):
    before = tiny("esp_dqn")
    with contextlib.suppress(InputError):
        after = before.set(parse_settings([f"{path}={text}"])).settings
        assert {key for key, value in before.settings.items() if after[key] != value} <= {path}


@seeded
@given(st.floats(0, 1), st.lists(st.integers(1, 999), min_size=1), st.sampled_from(["", " "]))
def test_an_assignment_sets_the_value_that_it_spells(tiny, discount, sizes, gap):
    typed = [f"agent.discount{gap}={gap}{discount}", f"agent.hidden={sizes}".replace(" ", gap)]
    agent = tiny().set(parse_settings(typed)).agent
    assert (agent.discount, agent.hidden) == (discount, tuple(sizes))
