"""Each mistake on the command line is named, and touches nothing."""

import shlex

import pytest

from espjax.cli.choosing import read_observation
from espjax.errors import InputError

TRAIN = "train dqn CartPole-v1 --out {new}"
MISTAKES = {
    f"{TRAIN} --seeds 0": "seeds='0'",
    f"{TRAIN} --seeds 1e9": "at most 1,000,000",
    f"{TRAIN} --seeds many": "seeds='many'",
    f"{TRAIN} --seeds 1,1": "listed twice",
    f"{TRAIN} --seeds 9-3": "rising range",
    f"{TRAIN} --steps -1": "loop.steps='-1'",
    f"{TRAIN} --steps 1e12": "limit",
    f"{TRAIN} --steps 1": "less than one iteration",
    f"{TRAIN} --steps 100 --set loop.warmup_steps=500": "warm-up",
    f"{TRAIN} --set agent.discount": "PATH=VALUE",
    f"{TRAIN} --set agent.discount=1.5": "at most 1",
    f"{TRAIN} --set agent.discount=0,9": "agent.discount='0,9'",
    f"{TRAIN} --set agent.learning_rate=-1": "at least 0",
    f"{TRAIN} --set agent.learnig_rate=1": "did you mean 'agent.learning_rate'",
    f"{TRAIN} --set agent.hidden=wide": "agent.hidden='wide'",
    f"{TRAIN} --set agent.hidden=1,024": "no thousands separator",
    f"{TRAIN} --set agent.network=resnet": "agent.network='resnet'",
    f"{TRAIN} --set env.total_mass=2": "follows from",
    f"{TRAIN} --set env.features=@missing.txt": "missing.txt",
    f"{TRAIN} --set loop.batch_size=1e6": "exceeds loop.buffer_size",
    f"{TRAIN} --set loop.buffer_size=2e9": "memory",
    f"{TRAIN} --set agent.hidden=1e6,1e6": "memory",
    f"{TRAIN} --variant papers": "papers",
    "train dqm CartPole-v1 --out {new}": "did you mean 'dqn'",
    "train dqn Cartpole --out {new}": "did you mean 'CartPole-v1'",
    "train dqn no_such_module:make --out {new}": "cannot import",
    "train dqn Pendulum-v1 --out {new}": "use ppo",
    "train q_learning CartPole-v1 --out {new}": "dqn",
    "train ppo CartPole-v1 --set agent.minibatches=7 --out {new}": "does not divide",
    "train esp_dqn CartPole-v1 --set env.features=none --out {new}": "needs features",
    "train dqn GridWorld-v0 --set env.slip=2 --out {new}": "env.slip",
    "train dqn CartPole-v1 --out {foreign}": "not espjax's",
    "train dqn CartPole-v1 --out {foreign}/notes.txt": "Not a directory",
    "train dqn CartPole-v1 --out {foreign}/notes.txt/below": "notes.txt",
    "train dqn CartPole-v1 --out gs://bucket/runs": "is a URL",
    "sweep {new}.toml --out {new}": "new.toml",
    "sweep {foreign}/empty.toml --out {new}": "agent.discount",
    "explain {new}": "does not exist",
    "audit {foreign}": "not a run folder",
    "report {foreign}": "not a run folder",
    "status {foreign}": "not a run folder",
    "watch {new}": "does not exist",
    "list dqn Nowhere-v0": "Nowhere-v0",
}
FILES = {
    "notes.txt": "mine",
    "empty.toml": 'algorithm = "dqn"\nenv = "CartPole-v1"\n[grid]\nagent.discount = []\n',
}


@pytest.mark.parametrize(("command", "cause"), MISTAKES.items(), ids=list(MISTAKES))
def test_a_mistake_is_named_and_touches_nothing(cli, tmp_path, command, cause):
    foreign = tmp_path / "foreign"
    foreign.mkdir()
    for name, text in FILES.items():
        (foreign / name).write_text(text)
    words = [word.format(new=tmp_path / "new", foreign=foreign) for word in shlex.split(command)]
    result = cli(*words)
    assert result.code != 0
    assert cause in result.text
    assert {p.name: p.read_text() for p in tmp_path.rglob("*") if p.is_file()} == FILES
    assert not (tmp_path / "new").exists()


@pytest.mark.parametrize("text", ["1,-0.5", "1 \N{MINUS SIGN}.5\n", "[1, -0.5]", "(1, -5e-1)"])
def test_an_observation_reads_as_typed_or_saved(text, tmp_path):
    (tmp_path / "seen.txt").write_text(text, encoding="utf-8-sig")
    assert read_observation(text) == read_observation(f"@{tmp_path}/seen.txt") == [1, -0.5]


@pytest.mark.parametrize(
    "text", ["1,000", "0,05", "1,,2", "0,5;0,3", "x,y", "[1", "[" * 10**5], ids=len
)
def test_an_observation_that_could_be_misread_is_refused(text):
    with pytest.raises(InputError, match="--observation"):
        read_observation(text)
