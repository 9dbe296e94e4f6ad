import pytest

from drrsim.cli import main


@pytest.fixture
def run(capsys, tmp_path, monkeypatch):
    """Runs a command in an empty folder, and returns its status, output and errors."""
    monkeypatch.chdir(tmp_path)

    def command(*arguments):
        status = main([str(argument) for argument in arguments])
        return status, *capsys.readouterr()

    return command


@pytest.fixture(scope="session")
def files(small_thorax, tmp_path_factory):
    """The arguments that name the small thorax as a NIfTI file with its mask."""
    import SimpleITK as sitk

    folder = tmp_path_factory.mktemp("patient")
    for name, volume in (("ct.nii.gz", small_thorax.ct), ("mask.mha", small_thorax.target)):
        image = sitk.GetImageFromArray(volume.array)
        image.SetSpacing(volume.spacing.tolist())
        image.SetOrigin(volume.origin.tolist())
        sitk.WriteImage(image, folder / name)
    return folder / "ct.nii.gz", "--target", folder / "mask.mha"
