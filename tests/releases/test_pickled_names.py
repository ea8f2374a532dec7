"""The classes that users' pickles name, and the functions that their files name, stay in place."""

import importlib
import pickle

NAMES = {
    "adapters.atari.frame_stack": "Stacks",
    "adapters.exports.gymnasium_vector": "from_spec",
    "adapters.minari_env": "make_env",
    "adapters.suites.gymnax": "GymnaxState",
    "adapters.suites.support": "KeyedState",
    "core.capabilities": "Capabilities",
    "core.faults": "Fault",
    "core.info": "Info Ragged Text When",
    "core.snapshot": "Snapshot WrapperRows",
    "core.spec": "Spec",
    "core.time_limit": "AgentsTimeLimit GoalTimeLimit LimitedState TimeLimit",
    "core.timestep": "TimeStep Transition VecTimeStep",
    "envs.classic.acrobot": "Acrobot AcrobotState",
    "envs.classic.cartpole": "CartPole CartPoleState",
    "envs.classic.mountain_car": "MountainCar",
    "envs.classic.mountain_car_continuous": "MountainCarContinuous",
    "envs.classic.pendulum": "Pendulum PendulumState",
    "envs.classic.valley": "CarState",
    "envs.goal.bit_flip": "BitFlip BitFlipState",
    "envs.goal.point_maze": "PointMaze PointMazeState",
    "envs.goal.point_reach": "PointReach PointReachState",
    "envs.multi_agent.bitboard": "Cells",
    "envs.multi_agent.connect_four": "ConnectFour ConnectFourState",
    "envs.multi_agent.simple_spread": "SimpleSpread SimpleSpreadState",
    "envs.toy_text.blackjack": "Blackjack BlackjackState",
    "envs.toy_text.cliff_walking": "CliffWalking CliffWalkingState",
    "envs.toy_text.frozen_lake": "FrozenLake FrozenLakeState",
    "envs.toy_text.taxi": "Taxi TaxiState",
    "loops.evaluation": "Evaluation",
    "render.video": "Video",
    "replay.episodes": "Cursor Episodes",
    "replay.frame_ring": "ReplayState",
    "replay.frames": "Frames Window",
    "replay.priorities": "Priorities",
    "replay.ring": "BufferState",
    "replay.sampling": "Sample",
    "replay.steps": "Steps",
    "vector.episode_stats": "EpisodeStats",
    "vector.native.resets": "Prefetched",
    "vector.native.state": "NativeState Origin Slot",
    "vector.overlap": "Queue",
    "vector.state": "BatchState HostBatchState",
    "wrappers.agents_as_envs": "AgentRows",
    "wrappers.moments": "Moments Running Statistics Sum Tally",
    "wrappers.runner": "Rows WrapperState",
    "wrappers.sticky_action": "_Stickiness",
    "wrappers.versus": "Seat",
}
PATHS = {(f"jaxenvs.{module}", name) for module, names in NAMES.items() for name in names.split()}


def test_each_is_at_its_path():
    assert [path for path in PATHS if not hasattr(importlib.import_module(path[0]), path[1])] == []


def test_the_list_has_all_that_the_fixtures_name(release_0_2):
    named = set()

    class Noting(pickle.Unpickler):
        def find_class(self, module, name):
            named.add((module, name))
            return super().find_class(module, name)

    for path in release_0_2.rglob("*.pickle"):
        with path.open("rb") as file:
            Noting(file).load()
    assert len(named) > 50
    assert {path for path in named if path[0].startswith("jaxenvs")} <= PATHS
