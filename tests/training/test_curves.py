from unittest.mock import patch

import pytest
from matplotlib.figure import Figure

from drrsim.training.curves import draw_curves


@pytest.mark.parametrize("first_mm", [2.4, 50])
def test_curves_have_words_and_plain_numbers(first_mm, tmp_path):
    points = [
        {"step": step, "training_loss": 1, "loss": 1, "error_mm": error_mm}
        for step, error_mm in enumerate((first_mm, 2))
    ]
    with patch.object(Figure, "savefig", autospec=True) as save:
        draw_curves(points, tmp_path)
    axes = save.call_args.args[0].axes[1]
    assert axes.get_title() == "Error per axis, mm"
    assert 2 in [float(label.get_text() or 0) for label in axes.get_yticklabels(which="both")]
