"""The files in which a pytest run's ops and kernels were declared."""

import os
import sys


class Declarers:
    """Another process needs these as plugins: a worker, or the command that reruns a failure."""

    def __init__(self) -> None:
        self.files: list[str] = []
        self._file_count = self._backend_count = 0

    def after_import(self, file: str | None) -> None:
        """Whatever is new came from importing `file`; None stands for opcase's own plugins."""
        if self._take_news() is not None and file:
            self.files.append(file)

    def catch_up(self) -> None:
        """What a hook declared has no import to its name, so the kernels' own files must do."""
        self.files += filter(os.path.isfile, self._take_news() or ())

    def _take_news(self) -> list[str] | None:
        """The files of what was declared since the last call; None if nothing was."""
        module = sys.modules.get("opcase.ops.registry")
        if module is None:
            return None
        files, backends = list(module.registry.user_files), module.registry.user_backends
        if (len(files), len(backends)) == (self._file_count, self._backend_count):
            return None
        news = files[self._file_count :]
        self._file_count, self._backend_count = len(files), len(backends)
        return news
