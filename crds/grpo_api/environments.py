"""The text environments that a run plays or is tested on, and the rules of a turn."""

from typing import ClassVar, Literal

from pydantic import Field
from pydantic.alias_generators import to_camel

from grpo_api.base import IDENTIFIER, ApiModel, Importable, Json, ObjectName, Rule, ShortText
from grpo_api.service_keys import KeyName, KeyRef

EnvironmentName = Literal[
    "rubiks_cube", "sokoban", "frozen_lake", "gymnasium", "reasoning_gym", "openenv", "custom"
]
FIRST_TRAINING_SEED = 1_000_000

# Each parameter, and the environments that read it.
_PARAMETERS: dict[str, tuple[str, ...]] = {
    "scramble_depth": ("rubiks_cube",),
    "size": ("sokoban", "frozen_lake"),
    "coordinates": ("sokoban", "frozen_lake"),
    "boxes": ("sokoban",),
    "hole_chance": ("frozen_lake",),
    "slip_chance": ("frozen_lake",),
    "id": ("gymnasium", "reasoning_gym"),
    "actions": ("gymnasium", "openenv"),
    "success_reward": ("gymnasium", "openenv"),
    "factory": ("custom",),
    "options": ("gymnasium", "reasoning_gym", "openenv", "custom"),
    "config_map": ("gymnasium", "custom"),
}
# `Game.label`, for the game that `{0}` stands for.
_LABEL = "(has({0}.alias) ? {0}.alias : {0}.name == 'reasoning_gym' && has({0}.id) ? {0}.id : {0}.name)"


def needs_sessions(owner: str) -> str:
    """The CEL for `Environment.uses_sessions`, of whatever may have an `environment`."""
    return f"(has({owner}.environment) && {owner}.environment.mix.exists(g, g.name == 'reasoning_gym'))"


def _ownership_rule(parameter: str) -> Rule["Game"]:
    """The rule that only the environments that read a parameter may set it."""
    field, owners = to_camel(parameter), _PARAMETERS[parameter]
    return Rule(
        cel=f"!has(self.{field}) || self.name in {list(owners)}",
        is_broken=lambda game: getattr(game, parameter) is not None and game.name not in owners,
        message=f"{field} is a parameter of {' and '.join(owners)} only",
        field=field,
    )


class Game(ApiModel):
    """One environment, its share of the puzzles, and its parameters."""

    name: EnvironmentName = Field(description="Which environment; `custom` is one of your own.")
    alias: str | None = Field(
        None,
        max_length=63,
        pattern=f"^{IDENTIFIER}$",
        description="Its tag in metrics and traces, to tell two uses of one environment apart. Default: "
        "`name`, or for reasoning_gym `id`.",
    )
    weight: int = Field(1, ge=1, le=65536, description="Puzzles in a row that are this environment's.")
    max_actions: int | None = Field(
        None,
        ge=1,
        le=10000,
        description="Actions in an episode. Default: 20 for rubiks_cube, otherwise 10. reasoning_gym takes "
        "one answer.",
    )
    instruction: str | None = Field(
        None, min_length=1, max_length=16384, description="Replaces the environment's own rules and legend."
    )
    length_hint: int | None = Field(
        None, ge=1, le=2**20, description="Each turn asks for a reply of at most this many tokens."
    )
    scramble_depth: int | None = Field(
        None, ge=1, le=1000, description="rubiks_cube: random moves from the solved cube. Default 1."
    )
    size: int | None = Field(
        None,
        ge=2,
        le=32,
        description="sokoban, frozen_lake: side of the grid. Default 6, walls included, and 4.",
    )
    coordinates: bool | None = Field(
        None, description="sokoban, frozen_lake: also give positions as (row, column). Default false."
    )
    boxes: int | None = Field(None, ge=1, le=8, description="sokoban: boxes. Default 1.")
    hole_chance: float | None = Field(
        None, ge=0, le=0.5, description="frozen_lake: chance that a tile is a hole. Default 0.1."
    )
    slip_chance: float | None = Field(
        None, ge=0, le=1, description="frozen_lake: chance that a move goes sideways. Default 0.2."
    )
    id: ShortText | None = Field(
        None,
        description="gymnasium: the id for `gymnasium.make`, such as `Taxi-v4` or `module:Mine-v0`. "
        "reasoning_gym: the task, such as `countdown`.",
    )
    url: str | None = Field(
        None,
        max_length=1024,
        pattern=r"^https?://[^@?#\s]+$",
        examples=["http://wordle.games:8000"],
        description="openenv: the server's root, with no credentials and no query.",
    )
    secret_name: ObjectName | None = Field(
        None, description="openenv: a Secret whose key `OPENENV_TOKEN` holds the server's bearer token."
    )
    action_fields: list[ShortText] | None = Field(
        None,
        min_length=1,
        max_length=64,
        description="openenv: the fields of an action that the model writes: the value of one, or a JSON "
        "object of several. Default: the only required field, or else all.",
    )
    observation_fields: list[ShortText] | None = Field(
        None,
        min_length=1,
        max_length=64,
        description="openenv: the fields of an observation to show. Default: all but `metadata`.",
    )
    actions: list[ShortText] | None = Field(
        None,
        min_length=1,
        max_length=256,
        description="gymnasium: a name for each discrete action, in order. Default: their numbers. "
        "openenv: the only actions that the model may give.",
    )
    success_reward: float | None = Field(
        None,
        description="gymnasium, openenv: an episode whose last action earns this or more is a success. "
        "Default 1. `is_success` or `success` decides instead, in Gymnasium's `info`, or without this field "
        "in OpenEnv's observation.",
    )
    factory: Importable | None = Field(
        None, description="custom: the class, or a function that makes one, as `module:attribute`."
    )
    options: Json | None = Field(
        None,
        description="gymnasium, reasoning_gym, custom: keywords for making it. openenv: those of `reset`.",
    )
    config_map: ObjectName | None = Field(
        None, description="gymnasium, custom: a ConfigMap whose files are put on the Python path."
    )

    rules: ClassVar = (
        *map(_ownership_rule, _PARAMETERS),
        Rule["Game"](
            cel="self.name != 'gymnasium' || has(self.id)",
            is_broken=lambda game: game.name == "gymnasium" and game.id is None,
            message="gymnasium needs id, such as Taxi-v4",
            field="id",
        ),
        Rule["Game"](
            cel="self.name != 'reasoning_gym' || (has(self.id) && !has(self.maxActions))",
            is_broken=lambda game: (
                game.name == "reasoning_gym" and (game.id is None or bool(game.max_actions))
            ),
            message="reasoning_gym needs id, such as countdown, and takes one answer, so no maxActions",
            field="id",
        ),
        Rule["Game"](
            cel="self.name == 'openenv' ? has(self.url) : !(has(self.url) || has(self.secretName)"
            " || has(self.actionFields) || has(self.observationFields))",
            is_broken=lambda game: (
                not game.url
                if game.name == "openenv"
                else any((game.url, game.secret_name, game.action_fields, game.observation_fields))
            ),
            message="openenv needs url; no other takes url, secretName, actionFields or observationFields",
            field="url",
        ),
        Rule["Game"](
            cel="self.name != 'custom' || has(self.factory)",
            is_broken=lambda game: game.name == "custom" and game.factory is None,
            message="a custom environment needs factory, as module:attribute",
            field="factory",
        ),
        Rule["Game"](
            cel="self.name != 'sokoban'"
            " || (has(self.size) ? self.size : 6) >= (has(self.boxes) ? self.boxes : 1) + 4",
            is_broken=lambda game: game.name == "sokoban" and (game.size or 6) < (game.boxes or 1) + 4,
            message="sokoban needs a size of at least 4 more than its boxes; raise size, or lower boxes",
            field="size",
        ),
    )

    @property
    def label(self) -> str:
        return self.alias or (self.id if self.name == "reasoning_gym" else None) or self.name

    @property
    def is_one_question(self) -> bool:
        """Whether an episode is a single answer, whatever the rules of a turn allow."""
        return self.name == "reasoning_gym"

    @property
    def key_ref(self) -> KeyRef | None:
        return KeyRef(self.secret_name, KeyName.OPENENV) if self.secret_name else None

    @property
    def action_budget(self) -> int:
        return self.max_actions or (20 if self.name == "rubiks_cube" else 10)


class Environment(ApiModel):
    """Text environments, and how the model takes turns in them."""

    mix: list[Game] = Field(min_length=1, max_length=16, description="The environments, in turn by weight.")
    first_seed: int | None = Field(
        None,
        ge=0,
        le=2**31 - 1,
        description="Seed of the first puzzle; each further one has the next. Default: 1000000 in training, "
        "and 0 in a benchmark.",
    )
    max_turns: int = Field(10, ge=1, le=1000, description="Replies of the model in an episode.")
    max_actions_per_turn: int = Field(1, ge=1, le=1000, description="Further actions in a reply are ignored.")
    action_separator: str = Field("||", min_length=1, max_length=16, description="Between two actions.")
    think: bool = Field(True, description="A reply has `<think>` before `<answer>`.")
    format_penalty: float = Field(
        -0.1,
        ge=-1000,
        le=0,
        description="Added to the reward for each turn with an unknown action or with none.",
    )
    context_turns: int | None = Field(
        None, ge=1, le=1000, description="A prompt keeps this many states, the current one too. Default: all."
    )
    max_prompt_tokens: int = Field(
        4096, ge=1, le=2**20, description="The oldest turns are dropped until a prompt has at most this many."
    )
    system_prompt: str = Field(
        "You are a helpful assistant.", max_length=65536, description="An empty text means none."
    )

    rules: ClassVar = (
        Rule["Environment"](
            cel=f"self.mix.all(a, self.mix.exists_one(b, {_LABEL.format('a')} == {_LABEL.format('b')}))",
            is_broken=lambda environment: (
                len({game.label for game in environment.mix}) < len(environment.mix)
            ),
            message="two environments have the same name; tell them apart with alias",
            field="mix",
        ),
    )

    def puzzle(self, number: int) -> tuple[Game, int]:
        """The environment and the seed of a puzzle. Puzzles count from 0, and on from batch to batch."""
        seed = (FIRST_TRAINING_SEED if self.first_seed is None else self.first_seed) + number
        place = number % sum(game.weight for game in self.mix)
        for game in self.mix:
            if place < game.weight:
                break
            place -= game.weight
        return game, seed

    @property
    def uses_sessions(self) -> bool:
        return any(game.name == "reasoning_gym" for game in self.mix)

    @property
    def config_maps(self) -> list[str]:
        return [game.config_map for game in self.mix if game.config_map]
