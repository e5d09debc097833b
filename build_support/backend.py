"""setuptools' build backend, which also asks for NVIDIA's compiler where the build needs it."""

from typing import Any

from setuptools import build_meta
from setuptools.build_meta import *  # noqa: F403

from .toolkit import choose


def get_requires_for_build_wheel(config_settings: Any = None) -> list[str]:
    return [*build_meta.get_requires_for_build_wheel(config_settings), *choose().missing_wheels]


def get_requires_for_build_editable(config_settings: Any = None) -> list[str]:
    return [*build_meta.get_requires_for_build_editable(config_settings), *choose().missing_wheels]
