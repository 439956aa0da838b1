"""The options of `espjax train` itself."""

import pytest
from conftest import TINY


def test_without_a_folder_nothing_is_stored(tiny, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    changes = [f"--set={path}={value}" for path, value in TINY.items() if path in tiny().settings]
    result = cli("train", "dqn", "CartPole-v1", "--seeds", "0-7", *changes)
    assert not result.code
    assert "median return" in result.text
    assert "Nothing was stored" in result.text
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--seeds", "1,000"], "thousands separator"),
        (["--seeds", "1,500"], "thousands separator"),
        (["--seeds", "0-1,000"], "thousands separator"),
        (["--seeds", "1-" + "9" * 5000], "not a whole number"),
        (["--seeds", "9999999998-9999999999"], "32 bits"),
        (["--tensorboard"], "give one with --out"),
        (["--keep-buffer"], "give one with --out"),
        (["--wandb", "p"], "give one with --out"),
    ],
)
def test_bad_options_are_refused(cli, options, message):
    result = cli("train", "dqn", "CartPole-v1", *options)
    assert result.code == 1
    assert message in result.text
