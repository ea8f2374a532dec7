"""The toy-text envs against Gymnasium's. Draws are seeded, so the statistics cannot flake."""

import collections
import functools
import itertools
import types

import gymnasium
import jax
import jax.numpy as jnp
import numpy as np
import pytest
from gymnasium.envs.toy_text import blackjack as rules
from gymnasium.envs.toy_text.frozen_lake import generate_random_map

import jaxenvs
from jaxenvs.envs.toy_text import Blackjack, CliffWalking, FrozenLake, Taxi

IDS = ["FrozenLake-v1", "FrozenLake8x8-v1", "CliffWalking-v1", "Taxi-v4", "Blackjack-v1"]
FIELDS = ["row", "column", "passenger", "destination"]
WIDE_MAP = ["SFHFS", "FFFHG", "GSFFF"]
GRIDS = [
    ("FrozenLake-v1", {}),
    ("FrozenLake8x8-v1", {}),
    ("FrozenLake-v1", {"is_slippery": False, "desc": generate_random_map(5, seed=0)}),
    ("FrozenLake-v1", {"desc": WIDE_MAP, "success_rate": 0.7, "reward_schedule": [5, -2, -0.5]}),
    ("CliffWalking-v1", {}),
    ("CliffWalking-v1", {"is_slippery": True}),
    ("Taxi-v4", {}),
    ("Taxi-v4", {"is_rainy": True, "rainy_probability": 0.6}),
]


def both(id, **options):
    ours = jaxenvs.make(id, **options)
    return getattr(ours, "unwrapped", ours), gymnasium.make(id, **options).unwrapped


def name_of(env):
    return type(env).__name__


def keys(*shape):
    """Made in NumPy, since splitting a key would compile once for each shape."""
    words = np.random.default_rng(0).integers(2**32, size=(*shape, 2), dtype=np.uint32)
    return jax.random.wrap_key_data(words)


def outcomes(env, states, actions, draws):
    """Time steps `[cases, draws]`, from the fields `states` and the `actions` of each case."""

    def one(fields, action, key):
        return env.step(env.reset(key)[0]._replace(**fields), action)[1]

    run = jax.jit(jax.vmap(jax.vmap(one, (None, None, 0))))
    return jax.tree.map(np.asarray, run(states, actions, keys(len(actions), draws)))


def assert_drawn_from(columns, expected, case=None):
    """Each row of the columns is a possible outcome, and each is as frequent as it should be."""
    rows, unexplained = np.stack(columns), len(columns[0])
    for outcome, p in expected.items():
        count = (abs(rows - np.array(outcome, float)[:, None]) < 1e-6).all(axis=0).sum()
        mean = rows.shape[1] * p
        assert abs(count - mean) <= 5 * np.sqrt(mean * max(1 - p, 0)) + 1e-6, (case, outcome)
        unexplained -= count
    assert unexplained == 0, case


def summed(pairs):
    total = collections.Counter()
    for outcome, p in pairs:
        total[outcome] += p
    return total


@pytest.mark.parametrize("id", IDS)
def test_spaces_limits_and_default_options_are_gymnasiums(id):
    ours, theirs = jaxenvs.make(id), gymnasium.make(id)
    assert ours.observation_space == theirs.observation_space
    assert ours.action_space == theirs.action_space
    assert getattr(ours, "max_episode_steps", None) == theirs.spec.max_episode_steps
    original = vars(theirs.unwrapped)
    shared = ["is_slippery", "fickle_passenger", "rainy_probability", "fickle_probability"]
    for name, value in ({n: original[n] for n in shared if n in original}).items():
        assert getattr(ours, name) == value
    for name, value in theirs.spec.kwargs.items():
        assert getattr(ours, name) == value


@pytest.mark.parametrize(("id", "options"), GRIDS, ids=str)
def test_every_transition_has_gymnasiums_probability(id, options):
    ours, theirs = both(id, **options)
    cases = [(s, a) for s in theirs.P for a in theirs.P[s]]
    states, actions = np.int32(cases).T
    if id == "Taxi-v4":
        fields = np.int32([theirs.decode(s) for s in states]).T
    else:
        fields = np.divmod(states, np.int32(getattr(theirs, "ncol", 12)))
    fields = dict(zip(FIELDS, fields, strict=False))
    ts = outcomes(ours, fields, actions, draws=600)

    assert not np.any(ts.truncated)
    for index, (s, a) in enumerate(cases):
        expected = summed(((*outcome, round(p, 9)), p) for p, *outcome in theirs.P[s][a])
        columns = [x[index] for x in (ts.obs, ts.reward, ts.terminated, ts.info["prob"])]
        assert_drawn_from(columns, expected, (s, a))

    # A bias too small to show in one case would show in the sum over all.
    entries = [theirs.P[s][a] for s, a in cases]
    for side in range(3):
        target = np.array([entry[side % len(entry)][1] for entry in entries])
        p = np.array([sum(o[0] for o in e if o[1] == e[side % len(e)][1]) for e in entries])
        spread = np.sqrt(600 * (p * abs(1 - p)).sum())
        assert abs((ts.obs == target[:, None]).sum() - 600 * p.sum()) <= 4 * spread + 1e-3

    assert list(ts.info) == sorted(theirs.reset(seed=0)[1])
    if id == "Taxi-v4":
        masks = np.stack([theirs.action_mask(s) for s in theirs.P])
        assert ts.info["action_mask"].dtype == masks.dtype
        assert (ts.info["action_mask"] == masks[ts.obs]).all()


@pytest.mark.parametrize(("id", "options"), [GRIDS[i] for i in (2, 3, 5, 6)], ids=str)
def test_starts_have_gymnasiums_distribution(id, options):
    ours, theirs = both(id, **options)
    ts = jax.device_get(jax.jit(jax.vmap(lambda key: ours.reset(key)[1]))(keys(150_000)))
    starts = {(s, 1): p for s, p in enumerate(theirs.initial_state_distrib) if p}
    assert_drawn_from([ts.obs, ts.info["prob"]], starts)
    if id == "Taxi-v4":
        masks = np.stack([theirs.action_mask(s) for s in theirs.P])
        assert (ts.info["action_mask"] == masks[ts.obs]).all()


def test_taxi_encodes_as_gymnasium_does():
    theirs = gymnasium.make("Taxi-v4").unwrapped
    assert [Taxi.decode(s) for s in range(500)] == [theirs.decode(s) for s in range(500)]
    assert (Taxi.encode(*Taxi.decode(np.arange(500))) == np.arange(500)).all()


def test_successive_slips_are_independent():
    env = FrozenLake(desc=["F" * 9] * 4 + ["FFFFSFFFF"] + ["F" * 9] * 4)

    def walk(key):
        state, _ = env.reset(key)
        return jax.lax.scan(env.step, state, jnp.ones(3, int))[1].obs

    paths = jax.jit(jax.vmap(walk))(keys(100_000))
    moves = np.diff(paths, prepend=40, axis=1)
    assert_drawn_from(moves.T, dict.fromkeys(itertools.product([-1, 1, 9], repeat=3), 1 / 27))


@pytest.mark.parametrize("chance", [0.0, 0.3, 1.0])
def test_a_fickle_passenger_changes_destination_when_gymnasiums_does(chance):
    ours, theirs = both("Taxi-v4", fickle_passenger=True, fickle_probability=chance)
    # Drive empty, pick up, hit a wall, move, set down elsewhere, pick up and move again.
    actions = [3, 4, 1, 0, 1, 5, 4, 0]

    def drive(key):
        start = dict(zip(FIELDS, jnp.int32([0, 1, 0, 2]), strict=True))
        state = ours.reset(key)[0]._replace(**start)
        return jax.lax.scan(ours.step, state, jnp.int32(actions))[1].obs

    def their_drive(seed):
        theirs.reset(seed=seed)
        theirs.s = theirs.encode(0, 1, 0, 2)
        return tuple(theirs.step(action)[0] for action in actions)

    routes = {their_drive(seed) for seed in range(100)}
    expected = {route: 1 - chance if route[-1] % 4 == 2 else chance / 3 for route in routes}
    assert_drawn_from(np.asarray(jax.jit(jax.vmap(drive))(keys(50_000))).T, expected)


@functools.cache
def dealer_hands(hand):
    """The dealer's possible last hands, one for each score, with their probabilities."""
    if rules.sum_hand(hand) >= 17:
        return {hand: 1.0}
    examples, pairs = {}, []
    for card in rules.deck:
        for last, p in dealer_hands(tuple(sorted((*hand, card)))).items():
            kind = rules.score(last), rules.is_natural(last)
            pairs.append((examples.setdefault(kind, last), p / len(rules.deck)))
    return summed(pairs)


def their_step(theirs, player, dealer, action, card=None):
    theirs.player, theirs.dealer = list(player), list(dealer)
    theirs.np_random = types.SimpleNamespace(choice=lambda deck: card)
    (total, _, usable_ace), reward, terminated, _, _ = theirs.step(action)
    return total, usable_ace, reward, terminated


@pytest.mark.parametrize("options", [{}, {"sab": False}, {"sab": False, "natural": True}], ids=str)
def test_every_blackjack_transition_has_gymnasiums_probability(options):
    ours, theirs = both("Blackjack-v1", **options)
    hands = {
        (rules.sum_hand(hand), rules.usable_ace(hand), rules.is_natural(hand)): hand
        for size in (2, 3)
        for hand in itertools.combinations_with_replacement(range(1, 11), size)
        if not rules.is_bust(hand)
    }
    cases = list(itertools.product(hands, range(1, 11), (0, 1)))
    total, usable_ace, is_natural, showing, actions = np.int32([(*h, *c) for h, *c in cases]).T
    fields = {"total": total, "showing": showing}
    fields |= {"usable_ace": usable_ace > 0, "is_natural": is_natural > 0}
    ts = outcomes(ours, fields, actions, draws=4000)

    assert (ts.obs[1] == showing[:, None]).all()
    for index, (kind, card, action) in enumerate(cases):
        play = functools.partial(their_step, theirs, hands[kind], action=action)
        if action:
            expected = summed((play([card, 5], card=drawn), 1 / 13) for drawn in rules.deck)
        else:
            expected = summed((play(last), p) for last, p in dealer_hands((card,)).items())
        columns = [x[index] for x in (ts.obs[0], ts.obs[2], ts.reward, ts.terminated)]
        assert_drawn_from(columns, expected, cases[index])


def test_blackjack_deals_as_gymnasium_does():
    state, ts = jax.jit(jax.vmap(Blackjack().reset))(keys(200_000))
    expected = summed(
        ((rules.sum_hand(hand), card, rules.usable_ace(hand), rules.is_natural(hand)), 13**-3)
        for card, *hand in itertools.product(rules.deck, repeat=3)
    )
    assert_drawn_from([*ts.obs, state.is_natural], expected)


@pytest.mark.slow
def test_whole_games_of_blackjack_pay_as_gymnasiums_do():
    ours, theirs = both("Blackjack-v1")

    @functools.cache
    def payouts(hand, showing):
        if rules.is_bust(hand):
            return {(-1,): 1.0}
        if rules.sum_hand(hand) >= 18:
            ends = dealer_hands((showing,)).items()
            return summed(((their_step(theirs, hand, last, 0)[2],), p) for last, p in ends)
        draws = (payouts(tuple(sorted((*hand, card))), showing) for card in rules.deck)
        return summed((reward, p / 13) for odds in draws for reward, p in odds.items())

    def game(key):
        def turn(loop):
            return ours.step(loop[0], loop[1].obs[0] < 18)

        state, ts = ours.reset(key)
        return jax.lax.while_loop(lambda loop: ~loop[1].terminated, turn, turn((state, ts)))[1]

    deals = (payouts(tuple(hand), card) for card, *hand in itertools.product(rules.deck, repeat=3))
    expected = summed((reward, p / 13**3) for odds in deals for reward, p in odds.items())
    assert_drawn_from([jax.jit(jax.vmap(game))(keys(300_000)).reward], expected)


def test_a_planner_cannot_see_the_dealers_hand():
    env = Blackjack()
    state = jax.jit(env.reset)(jax.random.key(0))[0]._replace(showing=jnp.int32(10))
    endings = jax.jit(jax.vmap(lambda key: env.step(jaxenvs.rekey(state, key), 0)[0].dealer_ending))
    assert len(np.unique(endings(keys(500)))) == 7


@pytest.mark.parametrize(
    "env", [FrozenLake(desc=WIDE_MAP, is_slippery=False), CliffWalking(), Taxi()], ids=name_of
)
def test_a_deterministic_env_keeps_no_key(env):
    state, _ = jax.eval_shape(env.reset, jax.random.key(0))
    assert state.key is None


@pytest.mark.parametrize("x64", [False, True])
@pytest.mark.parametrize(
    "env",
    [
        FrozenLake(desc=WIDE_MAP),
        CliffWalking(is_slippery=True),
        Taxi(is_rainy=True, fickle_passenger=True),
        Blackjack(natural=True, sab=False),
    ],
    ids=name_of,
)
def test_the_state_keeps_its_types_for_any_key_and_integer_action(env, x64):
    with jax.enable_x64(x64):
        for impl, dtype in [("threefry2x32", int), ("rbg", jnp.uint8)]:
            before, _ = jax.eval_shape(lambda impl=impl: env.reset(jax.random.key(0, impl=impl)))
            after, _ = jax.eval_shape(env.step, before, jnp.zeros((), dtype))
            assert after == before


def test_probabilities_and_rewards_can_differ_between_envs():
    rewards = tuple(np.float32([[1, 2], [0, 0], [-1, -3]]))
    fields = {"success_rate": np.float32([1, 0]), "reward_schedule": rewards}
    envs = jaxenvs.make_vec("FrozenLake-v1", 2, desc=["FFF", "FSG", "FFF"], per_env=fields)
    _, ts = envs.step(envs.reset(jax.random.key(0))[0], np.array([2, 2]))
    assert ts.reward.tolist() == [1, -3]
    assert ts.info["prob"].tolist() == [1, 0.5]


@pytest.mark.parametrize(
    "desc",
    [WIDE_MAP, [list(row) for row in WIDE_MAP], np.array(WIDE_MAP), np.asarray(WIDE_MAP, "c")],
)
def test_every_form_of_a_map_gives_the_same_hashable_env(desc):
    env = FrozenLake(desc=desc, reward_schedule=[1, 0, 0])
    assert {env} == {FrozenLake(desc=tuple(WIDE_MAP))}


@pytest.mark.parametrize(
    ("id", "options", "message"),
    [
        ("FrozenLake-v1", {"desc": "SFFG"}, "is no list of rows"),
        ("FrozenLake-v1", {"desc": [[0, 1]]}, "is no list of rows"),
        ("FrozenLake-v1", {"desc": []}, "is no list of rows"),
        ("FrozenLake-v1", {"desc": ["SF", "G"]}, "different lengths"),
        ("FrozenLake-v1", {"desc": ["Sh", "FG"]}, r"holds \['h'\]"),
        ("FrozenLake-v1", {"desc": ["FF", "FG"]}, "has no start"),
        ("FrozenLake-v1", {"map_name": "5x5"}, r"not one of \['4x4', '8x8'\]"),
        ("FrozenLake-v1", {"map_name": None}, "generate_random_map"),
        ("FrozenLake-v1", {"success_rate": 1.5}, "success_rate must be a probability"),
        ("FrozenLake-v1", {"reward_schedule": (1, 0)}, "three rewards"),
        ("Taxi-v4", {"rainy_probability": -0.1}, "rainy_probability must be a probability"),
        ("Taxi-v4", {"fickle_probability": float("nan")}, "fickle_probability must be"),
    ],
)
def test_bad_options_are_refused(id, options, message):
    with pytest.raises(jaxenvs.UsageError, match=message):
        jaxenvs.make_vec(id, 2, **options)
