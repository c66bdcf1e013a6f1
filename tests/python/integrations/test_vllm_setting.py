"""The plug-in's switch, which needs no vLLM."""

import importlib.metadata
import sys
from types import SimpleNamespace

import pytest
import ridgeline_vllm

from harness.process import run_python
from ridgeline._integrations.vllm.plugin import PARTS, parts_named


@pytest.mark.parametrize("setting", [None, "", "0", "False"])
def test_without_the_setting_nothing_is_imported(monkeypatch, setting):
    monkeypatch.delenv("VLLM_RIDGELINE", raising=False)
    if setting is not None:
        monkeypatch.setenv("VLLM_RIDGELINE", setting)
    (entry,) = importlib.metadata.entry_points(group="vllm.general_plugins", name="ridgeline")
    script = f"import sys, {entry.module}; {entry.module}.{entry.attr}(); print('ridgeline' in sys.modules)"
    assert run_python(script) == "False"


def test_the_parts():
    assert parts_named("SETTING", "1") == parts_named("SETTING", " True") == PARTS
    assert parts_named("SETTING", "Norms, linear,") == ("linear", "norms")
    with pytest.raises(ValueError, match=r"SETTING is 'linear,moe', but must be .* experts"):
        parts_named("SETTING", "linear,moe")


@pytest.mark.parametrize("version", ["0.27.1", "0.3.6", "0.360.0"])
def test_another_release_is_refused(monkeypatch, version):
    monkeypatch.setenv("VLLM_RIDGELINE", "1")
    monkeypatch.setitem(sys.modules, "vllm", SimpleNamespace(__version__=version))
    with pytest.raises(RuntimeError, match=f"supports vLLM 0.26 and 0.36, but this is vLLM {version}"):
        ridgeline_vllm.register()
