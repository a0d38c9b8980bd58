"""A plan holds every method and strategy at its best for a machine, and says which to take for each goal."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import NamedTuple, get_args

from finetune_engine.contract.errors import InputError, RamError
from finetune_engine.contract.reports import DataReport, ModelFacts
from finetune_engine.contract.spec import CAUSAL_METHODS, METHOD_NAMES, Method, Spec
from finetune_engine.hardware import Machine
from finetune_engine.hardware.gpu_table import gpu_models, machine_from_gpu_name
from finetune_engine.plan.encoders import encoder_options
from finetune_engine.plan.estimates.encoders import ASSUMED_LENGTH
from finetune_engine.plan.estimates.state import adapted_linears
from finetune_engine.plan.hyperparameters import SpecBuilder, choose_learning
from finetune_engine.plan.search.options import Goal, Option, Search
from finetune_engine.plan.search.scaling import Shortlist, shortlist
from finetune_engine.plan.search.settings import candidate_parallelisms
from finetune_engine.plan.workload import Workload
from finetune_engine.util.units import format_bytes, format_duration, format_parameters, plural

LENGTH_WITHOUT_DATA = 2048
_FULL_NEEDS_EXAMPLES = 2000
_SHORTEST_SUGGESTED = 256
_SAVING_KEYS = ("activation_checkpointing", "offload_activations", "tile_tokens", "stream_layers")
_NEGLIGIBLE_TIME_CHANGE = 0.06
_WORTH_ANOTHER_METHOD = 1.1
"""Another method than the recommended one must be this many times as fast to be called the fastest."""
_WORTH_A_LESSER_METHOD = 1.5
_TRADE_OFFS: dict[Method, str] = {
    "full": "It changes the whole model, which learns the most from large data, and forgets the most.",
    "lora": "It trains a small add-on, an adapter, which is hard to overdo.",
    "qlora": "It trains a small adapter on a compressed model, which is a little less exact.",
}
_SPOKEN_NAMES = METHOD_NAMES | {"full": "Changing the whole model"}


class _Preference(NamedTuple):
    """The methods that may be recommended, from best to worst, and the reason for the first."""

    methods: list[Method]
    reason: str


@dataclass(frozen=True)
class Plan:
    """The options for one request, with the facts that they were estimated from."""

    request: Spec
    machine: Machine
    model: ModelFacts
    data: DataReport | None
    workload: Workload
    options: list[Option]
    """Options that serve a goal come first, and those that do not fit come last."""

    @property
    def recommended(self) -> Option | None:
        return self.best_for("best quality")

    def best_for(self, goal: Goal) -> Option | None:
        return next((option for option in self.options if goal in option.goals), None)

    def counterpart(self, option: Option) -> Option:
        """Return the option that corresponds to one of an earlier plan. Two options may have the same name."""
        namesakes = [own for own in self.options if own.name == option.name]
        if not namesakes:  # The number of GPUs may have changed, and with it the strategy.
            return next((own for own in self.options if own.spec.method == option.spec.method), self.options[0])
        return min(namesakes, key=lambda own: ("least memory" in own.goals) != ("least memory" in option.goals))

    def steps(self, option: Option) -> int | None:
        return self.workload.steps(option.spec) if self.data else None

    def require_recommended(self) -> Option:
        if self.recommended is None:
            raise self.does_not_fit_error()
        return self.recommended

    def does_not_fit_error(self) -> InputError:
        """Return the error for a plan with nothing to recommend."""
        methods = _preference(self.request, self.machine, self.model, self.workload).methods
        asked = [option for option in self.options if option.spec.method in methods]
        nearest = min(asked, key=lambda option: option.memory.total)
        cause = f"Even at its smallest, {nearest.name} does not. {nearest.why_it_does_not_fit}"
        return InputError("This run does not fit the machine", cause, self._smallest_change())

    def as_json(self) -> dict[str, object]:
        has_data = self.data is not None
        recommended = self.recommended
        return {
            "model": self.model.model_dump(exclude={"linears", "experts", "layer_dims"}),
            "recommended": recommended.as_json(has_data) if recommended else None,
            "alternatives": [option.as_json(has_data) for option in self.options if option is not recommended],
            "smallest_change": None if recommended else self._smallest_change(),
            "warnings": self.data.notices() if self.data else [],
        }

    def _smallest_change(self) -> str:
        """Return the advice for the slightest change that makes the run fit."""
        if fitting := next((option for option in self.options if option.fits), None):
            return f"Use --set method={fitting.spec.method}."
        request, machine, workload = self.request, self.machine, self.workload
        chosen = request.by_key()

        def request_with(changes: dict[str, object]) -> Spec:
            settings = {key: chosen[key] for key in request.set_by_user} | changes
            return Spec.request({key: value for key, value in settings.items() if value is not None})

        def fits(request: Spec, machine: Machine, workload: Workload) -> bool:
            methods = _preference(request, machine, self.model, workload).methods
            return bool(_smallest_options(_searches(request, methods[-1], machine, self.model, workload)))

        for key in ("micro_batch_tokens", *_SAVING_KEYS, "optimizer", "precision", "devices", "strategy"):
            if key in request.set_by_user and fits(request_with({key: None}), machine, workload):
                return f"Leave {key} unset."
        longest = workload.longest - workload.reply_limit
        length = 1 << ((longest - 1).bit_length() - 1)  # This is the next lower power of two.
        while length >= _SHORTEST_SUGGESTED:
            if fits(request, machine, workload.cut_to(length)):
                return f"Use --set max_length={length}."
            length //= 2
        may_offload = machine.capabilities.can_offload and "strategy" not in request.set_by_user
        if may_offload and fits(request_with({"cpu_offload": True}), machine, workload):
            return "Use --set cpu_offload=true, which is slow."
        rentals = [(count, name) for name in ("T4", "L4", "L40S", "H100", "H200") for count in (1, 2, 4, 8)]
        for count, name in sorted(rentals, key=lambda entry: entry[0] * gpu_models()[entry[1]].total):
            if fits(request_with({"devices": None}), machine_from_gpu_name(f"{count}x{name}"), workload):
                return f"Choose a smaller model, or a larger machine: it fits {count}×{name}."
        return "Choose a smaller model."


def make_plan(request: Spec, machine: Machine, model: ModelFacts, data: DataReport | None) -> Plan:
    """Return the plan for a request. Raise an error if its settings cannot work, whatever the memory."""
    if model.is_encoder or request.is_encoder:
        return _plan_for_encoders(request, machine, model, data)
    _check_request(request, model)
    length = request.max_length or min(LENGTH_WITHOUT_DATA, model.context_length or LENGTH_WITHOUT_DATA)
    workload = (Workload.of(data) if data else Workload.assumed(length)).for_objective(request, data)
    pinned = request.replace({"model": model.name, "revision": model.revision, **(data.revisions if data else {})})
    if data and data.needs_thinking:  # The result's template then prompts every user of the model as in training.
        pinned = pinned.replace({"template_kwargs.enable_thinking": True})
    max_length = data.max_length if data else length
    # A run that goes on from another trains the same weights: that run's adapter, or all of them.
    methods = [one for one in CAUSAL_METHODS if not request.parent or (one == "full") == (request.method == "full")]
    searches = {method: _searches(pinned, method, machine, model, workload, max_length) for method in methods}
    shortlists = {method: shortlist(searches[method]) for method in searches}
    options = [option for listed in shortlists.values() for option in listed.options]
    preferred, reason = _preference(request, machine, model, workload)
    asked = [option for option in options if option.spec.method in preferred]
    if all(option.error and not isinstance(option.error, RamError) for option in asked):
        raise next(option.error for option in asked if option.spec.method == preferred[0] and option.error)

    winners = _winners(preferred, searches, shortlists)
    if winners:
        if winners["least memory"] not in options:
            options.append(winners["least memory"])
        best_method = winners["best quality"].spec.method
        if best_method != preferred[0]:
            passed_over = {method: shortlists[method].best for method in preferred[: preferred.index(best_method)]}
            reason = f"{_why_passed_over(passed_over)}, so this is the next best. {_TRADE_OFFS[best_method]}"
        if winners["best quality"].streams_unasked:
            reason = "The model is too large for the memory, so its layers are streamed: brought in one at a time."

    def with_verdict(option: Option) -> Option:
        goals = tuple(goal for goal, winner in winners.items() if winner is option)
        verdict = reason if "best quality" in goals else _why_not(option, winners.get("best quality"), goals)
        return replace(option, verdict=verdict, goals=goals, choices=option.choices | {"method": verdict})

    return Plan(request, machine, model, data, workload, sorted(map(with_verdict, options), key=_display_order))


def _plan_for_encoders(request: Spec, machine: Machine, model: ModelFacts, data: DataReport | None) -> Plan:
    if "family" in request.set_by_user and request.is_encoder != model.is_encoder:
        cause = f"{model.name} is {'an encoder' if model.is_encoder else 'a language model'}."
        raise InputError("The model is of another family", cause, "Leave family unset.")
    if machine.capabilities.needs_fixed_shapes:
        cause = f"A {machine.backend.noun} compiles each shape anew, and encoders are not padded to a few."
        raise InputError("Encoders do not run on this device", cause, "Name a language model.")
    pins = {"model": model.name, "revision": model.revision, "family": "encoder", **(data.revisions if data else {})}
    options = encoder_options(request.replace(pins), machine, model, data)
    return Plan(request, machine, model, data, Workload.of(data) if data else Workload.assumed(ASSUMED_LENGTH), options)


def _winners(
    preferred: list[Method], searches: dict[Method, list[Search]], shortlists: dict[Method, Shortlist]
) -> dict[Goal, Option]:
    """Return the best option for each goal, or nothing if no preferred method fits."""
    best = _first_practical(shortlists[method].best for method in preferred)
    if best is None:
        return {}

    def handicapped_seconds(option: Option) -> float:
        return option.seconds if option.spec.method == best.spec.method else option.seconds * _WORTH_ANOTHER_METHOD

    # A method that the user asked for has no rivals.
    methods = preferred if len(preferred) == 1 else list(shortlists)
    each_fastest = filter(None, (shortlists[method].fastest for method in methods))
    fastest = [option for option in each_fastest if best.streams_unasked or not option.streams_unasked]
    fitting = [option for method in methods for option in shortlists[method].options if option.fits]
    fitting += [option for method in methods for option in _smallest_options(searches[method])]
    fitting = [option for option in fitting if best.streams_unasked or not option.streams_unasked]
    return {
        "best quality": best,
        "fastest": min(fastest, key=handicapped_seconds),
        "least memory": min(fitting, key=lambda option: option.memory.total),
    }


def _first_practical(best_options: Iterable[Option | None]) -> Option | None:
    """Return the first option that does not stream, or else the fastest of those that do.

    An option that generates slowly gives way to a later one that is much faster.
    """
    slow: Option | None = None
    streaming = []
    for option in filter(None, best_options):
        if option.streams_unasked:
            streaming.append(option)
        elif option.generates_slowly:
            slow = slow or option
        elif slow is None or option.seconds * _WORTH_A_LESSER_METHOD <= slow.seconds:
            return option
    if slow:
        return slow
    # They are in order of preference, so a later one must be clearly faster.
    return min(streaming, key=lambda one: one.seconds * _WORTH_ANOTHER_METHOD ** streaming.index(one), default=None)


def _why_passed_over(best_by_method: dict[Method, Option | None]) -> str:
    """Return why the preferred methods are not recommended, as the start of a sentence."""
    if slow := next((one for one in best_by_method.values() if one and one.generates_slowly), None):
        wait = format_duration(slow.replay.ahead.seconds + slow.replay.later_seconds)
        return f"{slow.name} would spend {wait} on writing general examples"
    method, best = next(iter(best_by_method.items()))
    return f"{_SPOKEN_NAMES[method]} {'fits only by streaming' if best else 'does not fit'}"


def _display_order(option: Option) -> tuple[int, bool]:
    goals = get_args(Goal)
    return goals.index(option.goals[0]) if option.goals else len(goals), not option.fits


def best_option(
    request: Spec, machine: Machine, model: ModelFacts, workload: Workload, methods: Iterable[Method] = ()
) -> Option | None:
    """Return the option that a whole plan would recommend, from `methods` if given. It skips the other options."""
    methods = methods or _preference(request, machine, model, workload).methods
    return _first_practical(shortlist(_searches(request, method, machine, model, workload)).best for method in methods)


def _searches(
    request: Spec,
    method: Method,
    machine: Machine,
    model: ModelFacts,
    workload: Workload,
    max_length: int | None = None,
) -> list[Search]:
    """Return a search for each parallelism of one method, in rising order of devices."""
    learning = SpecBuilder(request.model_copy(update={"method": method}))
    choose_learning(learning, model, workload, max_length or workload.longest)
    return [
        Search(learning, parallelism, machine, model, workload)
        for parallelism in candidate_parallelisms(request, machine, model)
    ]


def _smallest_options(searches: list[Search]) -> list[Option]:
    """Return those of a method's smallest options that fit. Memory is least on the fewest devices or on the most."""
    extremes = (searches[0].parallelism.devices, searches[-1].parallelism.devices)
    smallest = [search.smallest() for search in searches if search.parallelism.devices in extremes]
    return [option for option in smallest if option.fits]


def _why_not(option: Option, best: Option | None, goals: tuple[Goal, ...]) -> str:
    """Return the verdict on an option that is not the recommended one: what it would gain, and what it would cost."""
    if not option.fits:
        return option.why_it_does_not_fit
    trade_off = _TRADE_OFFS[option.spec.method]
    if best is None:
        return trade_off
    ratio = option.seconds / best.seconds
    time = f"takes {ratio:.1f} times as long" if ratio > 1 else f"saves {1 - ratio:.0%} of the time"
    if abs(ratio - 1) < _NEGLIGIBLE_TIME_CHANGE:
        time = "takes about as long"
    may_end_earlier = any(spec.max_steps or spec.time_budget_minutes for spec in (option.spec, best.spec))
    if option.spec.epochs != best.spec.epochs and not may_end_earlier:  # Only planned epochs differ, which are whole.
        time += f", with {plural(round(option.spec.epochs), 'epoch')} instead of {best.spec.epochs:g}"
    saving = best.memory.total - option.memory.total
    gain = f"It needs {format_bytes(saving)} less, and {time}." if "least memory" in goals else f"It {time}."
    if option.spec.method != best.spec.method:
        return f"{gain} {'Its layers are streamed. ' * option.streams_unasked}{trade_off}"
    if option.spec.optimizer_state == best.spec.optimizer_state:
        return f"{gain} The model comes out the same."
    return f"{gain} Its updates are a little {'less' if option.spec.optimizer_state == 'bf16' else 'more'} exact."


def _preference(request: Spec, machine: Machine, model: ModelFacts, workload: Workload) -> _Preference:
    """Return the methods that suit the request, the machine and the amount of data."""
    adapters: list[Method] = ["lora", "qlora"]
    if request.parent:
        return _Preference([request.method], "It goes on training the earlier run's weights.")
    if "method" in request.set_by_user:
        return _Preference([request.method], f"You chose it. {_TRADE_OFFS[request.method]}")
    if any(key.startswith("quant.") for key in request.set_by_user):
        return _Preference(["qlora"], "You set how the model is quantised.")
    if any(key.startswith("lora.") for key in request.set_by_user):
        return _Preference(adapters, "You set the adapter's options.")
    if not machine.gpus:
        reason = "It trains a small add-on, which suits a CPU and learns about as much as changing the whole model."
        return _Preference(adapters, reason)
    if not workload.is_assumed and (examples := request.sampled_count(workload.examples)) < _FULL_NEEDS_EXAMPLES:
        size = format_parameters(model.parameters)
        return _Preference(
            adapters, f"{examples:,} examples are too few to change all {size} weights, so it trains a small add-on."
        )
    return _Preference(["full", *adapters], "It changes the whole model, which learns the most from this much data.")


def _check_request(request: Spec, model: ModelFacts) -> None:
    """Raise an error for settings that the model cannot take, or that contradict each other."""
    request.check_max_length(model.context_length)
    request.check_objective()
    if request.method == "head" or request.candidates:
        cause = f"method=head and candidates are for encoders, and {model.name} is a language model."
        raise InputError("These settings do not go together", cause, "Leave out the model, or name an encoder.")
    if request.early_stopping and "eval_fraction" in request.set_by_user and not request.has_held_out_data:
        cause = "early_stopping watches the held-out loss."
        raise InputError("Nothing is held out", cause, "Leave eval_fraction unset.")
    for target in request.lora.targets:
        if not adapted_linears(model, request.lora.targets if target == "all-linear" else (target,)):
            groups = adapted_linears(model, ("all-linear",))
            known = ", ".join(dict.fromkeys(group.name.rpartition(".")[2] for group in groups))
            raise InputError(
                "Unknown LoRA target",
                f"The model has no linear layer '{target}'; it has {known}.",
                "List some of those in lora.targets, or give all-linear alone.",
            )
