import json
import shutil
from pathlib import Path

import pydicom
import pytest

from drrsim.data import Recipe, Shards


def test_a_printed_recipe_is_edited_and_passed_back(run, files):
    assert "forecasting" in run("recipe")[1].split()
    _, text, _ = run("recipe", "restoration")
    Path("mine.yaml").write_text(
        text.replace("size_px: null", "size_px: 16").replace("kind: phases", "kind: still")
    )
    expected = Recipe("restoration", size_px=16, motion="still")
    assert json.loads(run("recipe", "mine.yaml", "--json")[1]) == expected.to_dict()
    command = ("generate", "mine.yaml", files[0], *files, *files[1:], "--samples", 3, "-o", "out")
    status, report, _ = run(*command, "--json")
    assert status == 0 and json.loads(report)["written_samples"] == 3
    shards = Shards("out")
    assert shards[2]["clean"].shape == (1, 16, 16) and len(shards.manifest["patients"]) == 2
    assert "Wrote 0 samples, and kept 3" in run(*command)[1]


@pytest.mark.parametrize("layout", ["webdataset", "nnunet"])
def test_nothing_names_or_dates_the_patient(run, shared_data, layout):
    source = Path("Doe^Jane 1956-03-04")
    source.symlink_to(shared_data / "4d-lung-113")
    Path("tiny.yaml").write_text("base: segmentation\nsize_px: 8")
    assert (
        run(
            "generate",
            "tiny.yaml",
            source,
            "--target",
            "Tumor_c40",
            "--samples",
            2,
            "--layout",
            layout,
            "-o",
            "out",
        )[0]
        == 0
    )
    written = b"".join(bytes(path) + path.read_bytes() for path in Path("out").rglob("*") if path.is_file())
    header = pydicom.dcmread(next(source.rglob("*.dcm")), stop_before_pixels=True)
    private = [
        str(one.value) for one in header if one.VR in ("PN", "DA", "UI", "LO") and len(str(one.value)) > 5
    ]
    assert len(private) > 5
    assert not [
        text for text in [*private, "Jane", "1956-03", "Tumor_c40", "4d-lung"] if text.encode() in written
    ]
    shutil.rmtree("out")


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["segmentaton", "phantom"], "choose from segmentation"),
        (["segmentation", "phantom", "nowhere"], "nowhere does not exist"),
        (["segmentation", "phantom", "--target", "GTV"], "not a phantom"),
        (["segmentation", "CT", "CT", "--target", "MASK"], "once for each PATIENT"),
        (["segmentation", "CT"], "ct.nii.gz): there is no target"),
        (["segmentation", "phantom", "--samples", 0], "samples must be from 1"),
        (["segmentation", "phantom", "--layout", "zip"], "webdataset, nnunet"),
    ],
)
def test_mistakes_get_one_line_and_leave_nothing(run, files, arguments, cause):
    named = {"CT": files[0], "MASK": files[2]}
    status, _, errors = run("generate", *(named.get(one, one) for one in arguments), "-o", "out")
    assert status == 1 and cause in errors and errors.count("\n") == 1 and not Path("out").exists()
