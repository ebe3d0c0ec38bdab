"""Has the API reference show each docstring's closing example as code."""

from typing import Any

import griffe


class FencedExamples(griffe.Extension):
    def on_instance(self, *, obj: griffe.Object, **_: Any) -> None:
        if obj.docstring and ">>>" in obj.docstring.value:
            obj.docstring.value = obj.docstring.value.replace(">>>", "```pycon\n>>>", 1) + "\n```"
