"""The modules of release 0.1 that programs, pickles and the docs named can still be imported."""

import importlib
import subprocess
import sys

import pytest

from jaxenvs import moved

# Each module of that release that defined a public name, with one of its names.
DEFINED = """
    check:check_env cli:main core.env:Env core.errors:Error core.faults:Fault core.goal:GoalEnv
    core.info:Info core.info_stacking:stack_infos core.keys:rekey core.spaces:sample
    core.spec:Spec core.take:take core.timestep:TimeStep core.vec_env:VecEnv core.video:save_video
    her.buffer:BufferState her.relabeling:relabel loops.evaluate:evaluate
    loops.evaluation:Evaluation loops.policies:random_policy loops.rollout:rollout
    registry.ids:register registry.make_vec:make_vec wrappers.actions:ClipAction
    wrappers.actions:StickyAction wrappers.flatten:FlattenObservation
    wrappers.frame_stack:FrameStack wrappers.moments:Moments wrappers.normalize:NormalizeReward
    wrappers.transform:TransformObservation wrappers.wrapper:Wrapper adapters.from_brax:from_brax
    adapters.from_crafter:make_crafter adapters.from_gymnax:from_gymnax
    adapters.from_jumanji:from_jumanji adapters.from_minari:read_info_dicts
    adapters.to_gymnasium:to_gymnasium adapters.to_gymnasium_vector:to_gymnasium_vector
    adapters.to_minari:MinariWriter adapters.to_sb3:to_sb3
"""
IN_THE_DOCS = """
    bench:measure core.backend:Backend core.columns:split core.threefry:uniform core.trig:sin
    her.fusion:once her.packing:Packing vector.resets:Spare vector.shared_obs:SharedObs
    registry.backends:resolve registry.builtin:BUILTIN adapters.host.bridge:Bridge
    adapters.host.packing:Packing adapters.host.thread_states:keep_thread_state
    adapters.minari_env:make_env
"""


@pytest.mark.parametrize("entry", [*DEFINED.split(), *IN_THE_DOCS.split()])
def test_a_name_is_at_its_old_path(entry):
    module, name = entry.split(":")
    found = getattr(importlib.import_module(f"jaxenvs.{module}"), name)
    package = module.partition(".")[0]
    if entry in DEFINED.split() and package != "cli":
        public = f"jaxenvs.{package}" if package in ("adapters", "her", "wrappers") else "jaxenvs"
        assert found is getattr(importlib.import_module(public), name)


@pytest.mark.parametrize("old", moved.MODULES)
def test_every_line_of_the_table_leads_somewhere(old):
    module = importlib.import_module(f"jaxenvs.{old}")
    assert module.__all__
    with pytest.raises(AttributeError, match=old):
        module.no_such_name  # noqa: B018


def test_an_old_module_hides_no_function_in_a_new_process():
    script = """
import jaxenvs.adapters.to_gymnasium
from jaxenvs.adapters.to_gymnasium import to_gymnasium
from jaxenvs.adapters.minari_env import *
import jaxenvs.core.trig, jaxenvs.adapters.to_minari
assert jaxenvs.adapters.to_gymnasium is to_gymnasium and make_env
assert jaxenvs.core.trig.sin is jaxenvs.numerics.sin
assert jaxenvs.adapters.to_minari.MinariWriter is jaxenvs.adapters.MinariWriter
"""
    subprocess.run([sys.executable, "-c", script], check=True)
