"""vLLM's entry point into ridgeline.

vLLM loads every installed plug-in in each of its processes. This package stands apart from `ridgeline`, so
that nothing of that is imported unless the plug-in is switched on.
"""

import os

SETTING = "VLLM_RIDGELINE"


def register() -> None:
    if (setting := os.environ.get(SETTING, "")).strip().lower() not in ("", "0", "false"):
        from ridgeline._integrations.vllm.plugin import install

        install(SETTING, setting)
