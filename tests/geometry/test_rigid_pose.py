import numpy as np
import pytest
import torch
from scipy.spatial.transform import Rotation

from drrsim import InputError
from drrsim.geometry import pose_parameters, rigid_pose

TURNS, CENTER = Rotation.random(5, random_state=0), np.array([10.0, -20, 30])
SHIFTS = np.random.default_rng(0).uniform(-50, 50, (5, 3))
FORMS = {
    "vector": TURNS.as_rotvec(degrees=True),
    "euler": TURNS.as_euler("xyz", degrees=True),
    "quaternion": 3 * TURNS.as_quat(),
    "6d": np.hstack([2 * TURNS.as_matrix()[..., 0], TURNS.as_matrix() @ (0.3, 0.5, 0)]),
}


@pytest.mark.parametrize("form", FORMS)
def test_each_form_is_scipys_rotation_about_the_center(form):
    poses = rigid_pose(SHIFTS, FORMS[form], CENTER, form=form)
    assert poses[:, :3, :3] == pytest.approx(TURNS.as_matrix())
    assert (poses @ (*CENTER, 1))[:, :3] == pytest.approx(CENTER + SHIFTS)
    assert rigid_pose(*pose_parameters(poses, CENTER, form=form), CENTER, form=form) == pytest.approx(poses)
    assert rigid_pose(SHIFTS, torch.tensor(FORMS[form]), CENTER, form=form).numpy() == pytest.approx(poses)


@pytest.mark.parametrize("form", FORMS)
def test_each_form_has_its_gradient_at_no_rotation(form):
    start = [torch.tensor(part, requires_grad=True) for part in pose_parameters(np.eye(4), form=form)]
    assert torch.autograd.gradcheck(lambda shift, turn: rigid_pose(shift, turn, CENTER, form=form), start)


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ({"rotation": (1, 2, 3), "form": "quaternion"}, "axis of 4"),
        ({"rotation": (0, 0, 0, 0), "form": "quaternion"}, "is no rotation"),
        ({"shift_mm": np.zeros((2, 3)), "rotation": np.zeros((3, 3))}, "as many"),
        ({"form": "matrix"}, "choose from"),
    ],
)
def test_bad_parts_are_refused(arguments, cause):
    with pytest.raises(InputError, match=cause):
        rigid_pose(**arguments)
