"""Adds the CPU kernels to the package that pyproject.toml describes, if they can be compiled."""

import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

from setuptools import Extension, setup
from setuptools.command.bdist_wheel import bdist_wheel
from setuptools.command.build_ext import build_ext
from setuptools.errors import CompileError

PACKAGE = "anfopt.runtime.cpu.native"
building = SimpleNamespace(**runpy.run_path(str(Path(*PACKAGE.split("."), "building.py"))))


def variant_of(name):
    return building.VARIANTS[name.rpartition(".")[2]]


class BuildKernels(build_ext):
    def initialize_options(self):
        super().initialize_options()
        self.parallel = True

    def get_ext_filename(self, name):
        return str(Path(*name.split(".")[:-1], variant_of(name).file_name))

    def build_extension(self, extension):
        library = Path(self.get_ext_fullpath(extension.name))
        try:
            building.Compiler.find().build(variant_of(extension.name), library)
        except building.BuildError as error:
            raise CompileError(str(error)) from None  # a warning, as the extension is optional


class WheelForAnyPython(bdist_wheel):
    """The libraries link to neither Python nor torch."""

    def get_tag(self):
        return "py3", "none", super().get_tag()[2]


def libraries():
    try:
        variants = building.Compiler.find().variants()
    except building.BuildError as error:
        print(f"warning: anfopt will use torch's CPU kernels: {error}", file=sys.stderr)
        return []
    return [Extension(f"{PACKAGE}.{each.name}", [], optional=True) for each in variants]


setup(
    ext_modules=libraries(),
    cmdclass={"build_ext": BuildKernels, "bdist_wheel": WheelForAnyPython},
)
