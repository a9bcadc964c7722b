import ovdeploy
from ovdeploy_cli.rendering import Report
from ovdeploy_cli.running import command
from ovdeploy_cli.views.doctor import diagnosed


@command()
def doctor() -> Report:
    """Check versions, devices and precisions, and say what to do about each. Exits 3 if something is broken."""
    return diagnosed(ovdeploy.doctor())
