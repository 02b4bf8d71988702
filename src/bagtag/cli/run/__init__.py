"""`bagtag run`: a program with `setup()` done, in every Python process that it starts."""

import os
import shutil
import subprocess
import sys
from pathlib import Path
from typing import NoReturn

import bagtag
from bagtag.cli.wording import printable
from bagtag.settings import SettingError


def main(command: list[str]) -> NoReturn:
    try:
        bagtag.setup()  # Here a bad setting can still stop the program from starting.
    except SettingError as error:
        _fail(str(error), 2)
    bagtag.shutdown()
    # The environment that holds bagtag need not be activated.
    search = os.pathsep.join([str(Path(sys.executable).parent), *os.get_exec_path()])
    if command[0].endswith(".py") and not shutil.which(command[0]):
        command = [sys.executable, *command]
    if (program := shutil.which(command[0], path=search)) is None:
        _fail(f"{command[0]}: no such program", 127)
    boot = str(Path(__file__).with_name("boot"))
    os.environ["PYTHONPATH"] = os.pathsep.join(filter(None, [boot, os.environ.get("PYTHONPATH")]))
    if sys.platform == "win32":
        sys.exit(subprocess.call([program, *command[1:]]))
    os.execv(program, [program, *command[1:]])


def _fail(message: str, code: int) -> NoReturn:
    print(printable(f"bagtag run: {message}"), file=sys.stderr)
    sys.exit(code)
