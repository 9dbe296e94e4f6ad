from drrsim.cli.display import print_table


def test_a_narrow_terminal_wraps_headings_between_words_and_keeps_cells_whole(monkeypatch, capsys):
    for name, value in {"FORCE_COLOR": "1", "TERM": "xterm", "COLUMNS": "44"}.items():
        monkeypatch.setenv(name, value)
    headings = ["", "RMS per axis", "within 2 mm", "beyond 3 mm"]
    print_table("Errors", headings, [["last position held", "1.40", "54.0%", "21.4%"]])
    shown = capsys.readouterr().out
    assert all(whole in shown for whole in ("last position held", "2 mm", "3 mm", "beyond"))
