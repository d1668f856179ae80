"""What a run prints in the terminal."""

import ramet
from ramet.chat.renderer import Renderer
from tests.dashboard.showcase import HOSTILE
from tests.runs import rl_config


def test_the_console_shows_a_models_markup_and_escapes_as_text(model_folder, tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(Renderer, "decode", lambda self, tokens: HOSTILE)
    monkeypatch.setenv("COLUMNS", "300")
    ramet.run("rl", rl_config(model_folder, tmp_path, max_steps=1))
    printed = capsys.readouterr().out
    assert "</script> [red]rich[/nothing] \\x1b]0;title\\x07\\x9b2J" in printed
    assert not {"\x1b", "\x07", "\x9b"} & set(printed)
