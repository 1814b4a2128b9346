"""`conf/` and the overrides, composed by Hydra into typed settings."""

import copy
from pathlib import Path
from typing import Any

import hydra
import yaml
from hydra.errors import HydraException
from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from planforge.config.params import Overrides
from planforge.config.schema import Settings, typed
from planforge.errors import ConfigError, PlanforgeError, choices


def template_folder() -> Path:
    """The project that `init` copies. In a source checkout it is the checkout itself."""
    package = Path(__file__).parent.parent
    return package / "template" if (package / "template").is_dir() else package.parent.parent


class Composer:
    def __init__(self, conf: Path) -> None:
        # A project made by an earlier release still finds the options that were added since.
        self._folders = (conf.resolve(), template_folder() / "conf")
        self._composed: dict[tuple[tuple[str, str], ...], Any] = {}

    def settings(self, overrides: Overrides) -> Settings:
        try:
            config = copy.deepcopy(self._compose(overrides.groups))
            for keys, value in overrides.values:
                assign(config, keys, value)
            return typed(OmegaConf.to_container(OmegaConf.create(config), resolve=True))
        except (
            HydraException,
            OmegaConfBaseException,
            yaml.YAMLError,
            ValueError,
            OSError,
        ) as error:
            cause = f"\n{error.__cause__}" if error.__cause__ else ""
            raise PlanforgeError(f"conf/ cannot be composed: {error}{cause}") from None

    def _compose(self, groups: dict[str, str]) -> Any:
        key = tuple(sorted(groups.items()))
        if key not in self._composed:
            for group, name in groups.items():
                self._check_option(group, name)
            arguments = [f"{group}={_quoted(name)}" for group, name in groups.items()]
            arguments.append(f"hydra.searchpath=[{_quoted(f'file://{self._folders[1]}')}]")
            with hydra.initialize_config_dir(str(self._folders[0]), version_base="1.3"):
                self._composed[key] = OmegaConf.to_container(hydra.compose("config", arguments))
        return self._composed[key]

    def _check_option(self, group: str, name: str) -> None:
        options = {
            file.relative_to(folder / group).with_suffix("").as_posix()
            for folder in self._folders
            for file in (folder / group).rglob("*.yaml")
        }
        if name not in options:
            problem = f"there is no conf/{group}/{name}.yaml."
            raise ConfigError(group, name, problem, choices(name, options))


def assign(config: Any, keys: tuple[str, ...], value: Any) -> None:
    """Sets one leaf. Keys are never split again, so they may hold dots, as tensor names do."""
    for key in keys[:-1]:
        if not isinstance(config.get(key), dict):
            config[key] = {}
        config = config[key]
    config[keys[-1]] = value


def _quoted(text: str) -> str:
    return "'" + text.replace("'", "\\'") + "'"
