from trimfleet.proto.v1 import knowledge_pb2 as _knowledge_pb2
from trimfleet.proto.v1 import serving_pb2 as _serving_pb2
from trimfleet.proto.v1 import types_pb2 as _types_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class JobState(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    JOB_STATE_UNSPECIFIED: _ClassVar[JobState]
    JOB_STATE_RUNNING: _ClassVar[JobState]
    JOB_STATE_PAUSED: _ClassVar[JobState]
    JOB_STATE_DONE: _ClassVar[JobState]
    JOB_STATE_FAILED: _ClassVar[JobState]
    JOB_STATE_CANCELLED: _ClassVar[JobState]

class StopReason(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    STOP_REASON_UNSPECIFIED: _ClassVar[StopReason]
    STOP_REASON_TIME: _ClassVar[StopReason]
    STOP_REASON_TRIALS: _ClassVar[StopReason]
    STOP_REASON_GOAL: _ClassVar[StopReason]
    STOP_REASON_CONVERGED: _ClassVar[StopReason]
    STOP_REASON_NOTHING_TO_TUNE: _ClassVar[StopReason]
    STOP_REASON_INTERRUPTED: _ClassVar[StopReason]
    STOP_REASON_ENERGY: _ClassVar[StopReason]
    STOP_REASON_MONEY: _ClassVar[StopReason]
    STOP_REASON_BREAK_EVEN: _ClassVar[StopReason]
    STOP_REASON_PUBLISHED_RULE: _ClassVar[StopReason]
    STOP_REASON_PLATEAU: _ClassVar[StopReason]
    STOP_REASON_OUTRACED: _ClassVar[StopReason]
    STOP_REASON_UNFINISHED: _ClassVar[StopReason]

class Strategy(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    STRATEGY_UNSPECIFIED: _ClassVar[Strategy]
    STRATEGY_SURVEY: _ClassVar[Strategy]
    STRATEGY_SEQUENTIAL: _ClassVar[Strategy]

class StopRule(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    STOP_RULE_UNSPECIFIED: _ClassVar[StopRule]
    STOP_RULE_AUTO: _ClassVar[StopRule]
    STOP_RULE_PUBLISHED: _ClassVar[StopRule]
    STOP_RULE_BUDGET: _ClassVar[StopRule]

class Stage(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    STAGE_UNSPECIFIED: _ClassVar[Stage]
    STAGE_BUILDING: _ClassVar[Stage]
    STAGE_TUNING: _ClassVar[Stage]
    STAGE_SUSPENDED: _ClassVar[Stage]
    STAGE_WAITING: _ClassVar[Stage]

class Bottleneck(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    BOTTLENECK_UNSPECIFIED: _ClassVar[Bottleneck]
    BOTTLENECK_BUILDING: _ClassVar[Bottleneck]
    BOTTLENECK_RUNNING: _ClassVar[Bottleneck]
    BOTTLENECK_TRANSFER: _ClassVar[Bottleneck]
    BOTTLENECK_SEARCH: _ClassVar[Bottleneck]
    BOTTLENECK_STORE: _ClassVar[Bottleneck]
    BOTTLENECK_AGENT: _ClassVar[Bottleneck]

class DeviceState(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    DEVICE_STATE_UNSPECIFIED: _ClassVar[DeviceState]
    DEVICE_STATE_READY: _ClassVar[DeviceState]
    DEVICE_STATE_SET_ASIDE: _ClassVar[DeviceState]
    DEVICE_STATE_BACKED_OFF: _ClassVar[DeviceState]
    DEVICE_STATE_DRAINING: _ClassVar[DeviceState]
    DEVICE_STATE_UNFIT: _ClassVar[DeviceState]
    DEVICE_STATE_UNREACHABLE: _ClassVar[DeviceState]
JOB_STATE_UNSPECIFIED: JobState
JOB_STATE_RUNNING: JobState
JOB_STATE_PAUSED: JobState
JOB_STATE_DONE: JobState
JOB_STATE_FAILED: JobState
JOB_STATE_CANCELLED: JobState
STOP_REASON_UNSPECIFIED: StopReason
STOP_REASON_TIME: StopReason
STOP_REASON_TRIALS: StopReason
STOP_REASON_GOAL: StopReason
STOP_REASON_CONVERGED: StopReason
STOP_REASON_NOTHING_TO_TUNE: StopReason
STOP_REASON_INTERRUPTED: StopReason
STOP_REASON_ENERGY: StopReason
STOP_REASON_MONEY: StopReason
STOP_REASON_BREAK_EVEN: StopReason
STOP_REASON_PUBLISHED_RULE: StopReason
STOP_REASON_PLATEAU: StopReason
STOP_REASON_OUTRACED: StopReason
STOP_REASON_UNFINISHED: StopReason
STRATEGY_UNSPECIFIED: Strategy
STRATEGY_SURVEY: Strategy
STRATEGY_SEQUENTIAL: Strategy
STOP_RULE_UNSPECIFIED: StopRule
STOP_RULE_AUTO: StopRule
STOP_RULE_PUBLISHED: StopRule
STOP_RULE_BUDGET: StopRule
STAGE_UNSPECIFIED: Stage
STAGE_BUILDING: Stage
STAGE_TUNING: Stage
STAGE_SUSPENDED: Stage
STAGE_WAITING: Stage
BOTTLENECK_UNSPECIFIED: Bottleneck
BOTTLENECK_BUILDING: Bottleneck
BOTTLENECK_RUNNING: Bottleneck
BOTTLENECK_TRANSFER: Bottleneck
BOTTLENECK_SEARCH: Bottleneck
BOTTLENECK_STORE: Bottleneck
BOTTLENECK_AGENT: Bottleneck
DEVICE_STATE_UNSPECIFIED: DeviceState
DEVICE_STATE_READY: DeviceState
DEVICE_STATE_SET_ASIDE: DeviceState
DEVICE_STATE_BACKED_OFF: DeviceState
DEVICE_STATE_DRAINING: DeviceState
DEVICE_STATE_UNFIT: DeviceState
DEVICE_STATE_UNREACHABLE: DeviceState

class TuneSpec(_message.Message):
    __slots__ = ("source", "budget", "threads", "seed", "limits", "objective", "options", "search", "priority")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    BUDGET_FIELD_NUMBER: _ClassVar[int]
    THREADS_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    OBJECTIVE_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    SEARCH_FIELD_NUMBER: _ClassVar[int]
    PRIORITY_FIELD_NUMBER: _ClassVar[int]
    source: _types_pb2.Source
    budget: _types_pb2.Budget
    threads: int
    seed: int
    limits: _types_pb2.Limits
    objective: _types_pb2.Objective
    options: _types_pb2.Options
    search: Search
    priority: float
    def __init__(self, source: _Optional[_Union[_types_pb2.Source, _Mapping]] = ..., budget: _Optional[_Union[_types_pb2.Budget, _Mapping]] = ..., threads: _Optional[int] = ..., seed: _Optional[int] = ..., limits: _Optional[_Union[_types_pb2.Limits, _Mapping]] = ..., objective: _Optional[_Union[_types_pb2.Objective, str]] = ..., options: _Optional[_Union[_types_pb2.Options, _Mapping]] = ..., search: _Optional[_Union[Search, _Mapping]] = ..., priority: _Optional[float] = ...) -> None: ...

class Search(_message.Message):
    __slots__ = ("tuner", "filter", "retune", "strategy", "stop", "patience", "plateau", "exclude_sketches", "versions")
    TUNER_FIELD_NUMBER: _ClassVar[int]
    FILTER_FIELD_NUMBER: _ClassVar[int]
    RETUNE_FIELD_NUMBER: _ClassVar[int]
    STRATEGY_FIELD_NUMBER: _ClassVar[int]
    STOP_FIELD_NUMBER: _ClassVar[int]
    PATIENCE_FIELD_NUMBER: _ClassVar[int]
    PLATEAU_FIELD_NUMBER: _ClassVar[int]
    EXCLUDE_SKETCHES_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    tuner: str
    filter: _knowledge_pb2.FilterMode
    retune: bool
    strategy: Strategy
    stop: StopRule
    patience: int
    plateau: int
    exclude_sketches: _containers.RepeatedScalarFieldContainer[str]
    versions: int
    def __init__(self, tuner: _Optional[str] = ..., filter: _Optional[_Union[_knowledge_pb2.FilterMode, str]] = ..., retune: _Optional[bool] = ..., strategy: _Optional[_Union[Strategy, str]] = ..., stop: _Optional[_Union[StopRule, str]] = ..., patience: _Optional[int] = ..., plateau: _Optional[int] = ..., exclude_sketches: _Optional[_Iterable[str]] = ..., versions: _Optional[int] = ...) -> None: ...

class Filtering(_message.Message):
    __slots__ = ("dropped", "audited", "audited_cold", "stepped_back", "cpu_s")
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    AUDITED_FIELD_NUMBER: _ClassVar[int]
    AUDITED_COLD_FIELD_NUMBER: _ClassVar[int]
    STEPPED_BACK_FIELD_NUMBER: _ClassVar[int]
    CPU_S_FIELD_NUMBER: _ClassVar[int]
    dropped: int
    audited: int
    audited_cold: int
    stepped_back: bool
    cpu_s: float
    def __init__(self, dropped: _Optional[int] = ..., audited: _Optional[int] = ..., audited_cold: _Optional[int] = ..., stepped_back: _Optional[bool] = ..., cpu_s: _Optional[float] = ...) -> None: ...

class Selector(_message.Message):
    __slots__ = ("device_class", "labels")
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    DEVICE_CLASS_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    device_class: str
    labels: _containers.ScalarMap[str, str]
    def __init__(self, device_class: _Optional[str] = ..., labels: _Optional[_Mapping[str, str]] = ...) -> None: ...

class Usage(_message.Message):
    __slots__ = ("wall_s", "cpu_s", "energy_j", "energy_source", "energy", "agents", "search_s")
    WALL_S_FIELD_NUMBER: _ClassVar[int]
    CPU_S_FIELD_NUMBER: _ClassVar[int]
    ENERGY_J_FIELD_NUMBER: _ClassVar[int]
    ENERGY_SOURCE_FIELD_NUMBER: _ClassVar[int]
    ENERGY_FIELD_NUMBER: _ClassVar[int]
    AGENTS_FIELD_NUMBER: _ClassVar[int]
    SEARCH_S_FIELD_NUMBER: _ClassVar[int]
    wall_s: float
    cpu_s: float
    energy_j: float
    energy_source: _types_pb2.EnergySource
    energy: _containers.RepeatedCompositeFieldContainer[_types_pb2.Energy]
    agents: _types_pb2.Cost
    search_s: float
    def __init__(self, wall_s: _Optional[float] = ..., cpu_s: _Optional[float] = ..., energy_j: _Optional[float] = ..., energy_source: _Optional[_Union[_types_pb2.EnergySource, str]] = ..., energy: _Optional[_Iterable[_Union[_types_pb2.Energy, _Mapping]]] = ..., agents: _Optional[_Union[_types_pb2.Cost, _Mapping]] = ..., search_s: _Optional[float] = ...) -> None: ...

class Progress(_message.Message):
    __slots__ = ("tasks", "active_tasks", "epoch", "outcomes", "first_ms", "latency_ms", "filtering", "measuring_s", "form", "dropped", "overruled", "upheld")
    class OutcomesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class DroppedEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    class OverruledEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class UpheldEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    TASKS_FIELD_NUMBER: _ClassVar[int]
    ACTIVE_TASKS_FIELD_NUMBER: _ClassVar[int]
    EPOCH_FIELD_NUMBER: _ClassVar[int]
    OUTCOMES_FIELD_NUMBER: _ClassVar[int]
    FIRST_MS_FIELD_NUMBER: _ClassVar[int]
    LATENCY_MS_FIELD_NUMBER: _ClassVar[int]
    FILTERING_FIELD_NUMBER: _ClassVar[int]
    MEASURING_S_FIELD_NUMBER: _ClassVar[int]
    FORM_FIELD_NUMBER: _ClassVar[int]
    DROPPED_FIELD_NUMBER: _ClassVar[int]
    OVERRULED_FIELD_NUMBER: _ClassVar[int]
    UPHELD_FIELD_NUMBER: _ClassVar[int]
    tasks: int
    active_tasks: int
    epoch: int
    outcomes: _containers.ScalarMap[str, int]
    first_ms: float
    latency_ms: float
    filtering: Filtering
    measuring_s: float
    form: Form
    dropped: _containers.ScalarMap[str, int]
    overruled: _containers.ScalarMap[str, str]
    upheld: _containers.ScalarMap[str, str]
    def __init__(self, tasks: _Optional[int] = ..., active_tasks: _Optional[int] = ..., epoch: _Optional[int] = ..., outcomes: _Optional[_Mapping[str, int]] = ..., first_ms: _Optional[float] = ..., latency_ms: _Optional[float] = ..., filtering: _Optional[_Union[Filtering, _Mapping]] = ..., measuring_s: _Optional[float] = ..., form: _Optional[_Union[Form, _Mapping]] = ..., dropped: _Optional[_Mapping[str, int]] = ..., overruled: _Optional[_Mapping[str, str]] = ..., upheld: _Optional[_Mapping[str, str]] = ...) -> None: ...

class Form(_message.Message):
    __slots__ = ("intervals", "gain", "cost_s", "plateaus", "competed", "suspended")
    INTERVALS_FIELD_NUMBER: _ClassVar[int]
    GAIN_FIELD_NUMBER: _ClassVar[int]
    COST_S_FIELD_NUMBER: _ClassVar[int]
    PLATEAUS_FIELD_NUMBER: _ClassVar[int]
    COMPETED_FIELD_NUMBER: _ClassVar[int]
    SUSPENDED_FIELD_NUMBER: _ClassVar[int]
    intervals: int
    gain: float
    cost_s: float
    plateaus: int
    competed: bool
    suspended: bool
    def __init__(self, intervals: _Optional[int] = ..., gain: _Optional[float] = ..., cost_s: _Optional[float] = ..., plateaus: _Optional[int] = ..., competed: _Optional[bool] = ..., suspended: _Optional[bool] = ...) -> None: ...

class Place(_message.Message):
    __slots__ = ("job", "name", "device_class", "position", "stage", "weight", "form", "score", "latency_ms", "team")
    JOB_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    DEVICE_CLASS_FIELD_NUMBER: _ClassVar[int]
    POSITION_FIELD_NUMBER: _ClassVar[int]
    STAGE_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    FORM_FIELD_NUMBER: _ClassVar[int]
    SCORE_FIELD_NUMBER: _ClassVar[int]
    LATENCY_MS_FIELD_NUMBER: _ClassVar[int]
    TEAM_FIELD_NUMBER: _ClassVar[int]
    job: str
    name: str
    device_class: str
    position: int
    stage: Stage
    weight: float
    form: Form
    score: float
    latency_ms: float
    team: str
    def __init__(self, job: _Optional[str] = ..., name: _Optional[str] = ..., device_class: _Optional[str] = ..., position: _Optional[int] = ..., stage: _Optional[_Union[Stage, str]] = ..., weight: _Optional[float] = ..., form: _Optional[_Union[Form, _Mapping]] = ..., score: _Optional[float] = ..., latency_ms: _Optional[float] = ..., team: _Optional[str] = ...) -> None: ...

class ListRankingRequest(_message.Message):
    __slots__ = ("page_size", "page_token", "device_class")
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    DEVICE_CLASS_FIELD_NUMBER: _ClassVar[int]
    page_size: int
    page_token: str
    device_class: str
    def __init__(self, page_size: _Optional[int] = ..., page_token: _Optional[str] = ..., device_class: _Optional[str] = ...) -> None: ...

class ListRankingResponse(_message.Message):
    __slots__ = ("places", "next_page_token")
    PLACES_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    places: _containers.RepeatedCompositeFieldContainer[Place]
    next_page_token: str
    def __init__(self, places: _Optional[_Iterable[_Union[Place, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class Result(_message.Message):
    __slots__ = ("evaluation", "stop_reason", "threads", "untuned", "fallbacks", "plain_operators", "notes", "payback", "sketch_failures")
    EVALUATION_FIELD_NUMBER: _ClassVar[int]
    STOP_REASON_FIELD_NUMBER: _ClassVar[int]
    THREADS_FIELD_NUMBER: _ClassVar[int]
    UNTUNED_FIELD_NUMBER: _ClassVar[int]
    FALLBACKS_FIELD_NUMBER: _ClassVar[int]
    PLAIN_OPERATORS_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    PAYBACK_FIELD_NUMBER: _ClassVar[int]
    SKETCH_FAILURES_FIELD_NUMBER: _ClassVar[int]
    evaluation: _types_pb2.Evaluation
    stop_reason: StopReason
    threads: int
    untuned: _containers.RepeatedScalarFieldContainer[str]
    fallbacks: _containers.RepeatedScalarFieldContainer[str]
    plain_operators: _containers.RepeatedScalarFieldContainer[str]
    notes: _containers.RepeatedScalarFieldContainer[str]
    payback: int
    sketch_failures: _containers.RepeatedCompositeFieldContainer[_types_pb2.SketchFailure]
    def __init__(self, evaluation: _Optional[_Union[_types_pb2.Evaluation, _Mapping]] = ..., stop_reason: _Optional[_Union[StopReason, str]] = ..., threads: _Optional[int] = ..., untuned: _Optional[_Iterable[str]] = ..., fallbacks: _Optional[_Iterable[str]] = ..., plain_operators: _Optional[_Iterable[str]] = ..., notes: _Optional[_Iterable[str]] = ..., payback: _Optional[int] = ..., sketch_failures: _Optional[_Iterable[_Union[_types_pb2.SketchFailure, _Mapping]]] = ...) -> None: ...

class Narrowed(_message.Message):
    __slots__ = ("offer", "notes")
    OFFER_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    offer: _types_pb2.Offer
    notes: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, offer: _Optional[_Union[_types_pb2.Offer, _Mapping]] = ..., notes: _Optional[_Iterable[str]] = ...) -> None: ...

class Failure(_message.Message):
    __slots__ = ("reason", "message")
    REASON_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    reason: str
    message: str
    def __init__(self, reason: _Optional[str] = ..., message: _Optional[str] = ...) -> None: ...

class Range(_message.Message):
    __slots__ = ("low", "likely", "high")
    LOW_FIELD_NUMBER: _ClassVar[int]
    LIKELY_FIELD_NUMBER: _ClassVar[int]
    HIGH_FIELD_NUMBER: _ClassVar[int]
    low: float
    likely: float
    high: float
    def __init__(self, low: _Optional[float] = ..., likely: _Optional[float] = ..., high: _Optional[float] = ...) -> None: ...

class Shortfall(_message.Message):
    __slots__ = ("bottleneck", "share", "message")
    BOTTLENECK_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    bottleneck: Bottleneck
    share: float
    message: str
    def __init__(self, bottleneck: _Optional[_Union[Bottleneck, str]] = ..., share: _Optional[float] = ..., message: _Optional[str] = ...) -> None: ...

class Forecast(_message.Message):
    __slots__ = ("trials", "time_s", "energy_j", "money", "history", "shortfall")
    TRIALS_FIELD_NUMBER: _ClassVar[int]
    TIME_S_FIELD_NUMBER: _ClassVar[int]
    ENERGY_J_FIELD_NUMBER: _ClassVar[int]
    MONEY_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    SHORTFALL_FIELD_NUMBER: _ClassVar[int]
    trials: int
    time_s: Range
    energy_j: Range
    money: Range
    history: int
    shortfall: Shortfall
    def __init__(self, trials: _Optional[int] = ..., time_s: _Optional[_Union[Range, _Mapping]] = ..., energy_j: _Optional[_Union[Range, _Mapping]] = ..., money: _Optional[_Union[Range, _Mapping]] = ..., history: _Optional[int] = ..., shortfall: _Optional[_Union[Shortfall, _Mapping]] = ...) -> None: ...

class Job(_message.Message):
    __slots__ = ("id", "name", "tune", "throttle", "colocate", "created_at", "state", "activity", "device_class", "progress", "usage", "result", "failure", "owner", "group", "selector", "pausing", "racing", "analysis", "forecast", "throttled", "colocated", "narrowed", "team", "tags", "currency", "pause_reason")
    class TagsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    TUNE_FIELD_NUMBER: _ClassVar[int]
    THROTTLE_FIELD_NUMBER: _ClassVar[int]
    COLOCATE_FIELD_NUMBER: _ClassVar[int]
    CREATED_AT_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    ACTIVITY_FIELD_NUMBER: _ClassVar[int]
    DEVICE_CLASS_FIELD_NUMBER: _ClassVar[int]
    PROGRESS_FIELD_NUMBER: _ClassVar[int]
    USAGE_FIELD_NUMBER: _ClassVar[int]
    RESULT_FIELD_NUMBER: _ClassVar[int]
    FAILURE_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    GROUP_FIELD_NUMBER: _ClassVar[int]
    SELECTOR_FIELD_NUMBER: _ClassVar[int]
    PAUSING_FIELD_NUMBER: _ClassVar[int]
    RACING_FIELD_NUMBER: _ClassVar[int]
    ANALYSIS_FIELD_NUMBER: _ClassVar[int]
    FORECAST_FIELD_NUMBER: _ClassVar[int]
    THROTTLED_FIELD_NUMBER: _ClassVar[int]
    COLOCATED_FIELD_NUMBER: _ClassVar[int]
    NARROWED_FIELD_NUMBER: _ClassVar[int]
    TEAM_FIELD_NUMBER: _ClassVar[int]
    TAGS_FIELD_NUMBER: _ClassVar[int]
    CURRENCY_FIELD_NUMBER: _ClassVar[int]
    PAUSE_REASON_FIELD_NUMBER: _ClassVar[int]
    id: str
    name: str
    tune: TuneSpec
    throttle: _serving_pb2.ThrottleSpec
    colocate: _serving_pb2.ColocateSpec
    created_at: float
    state: JobState
    activity: str
    device_class: str
    progress: Progress
    usage: Usage
    result: Result
    failure: Failure
    owner: str
    group: str
    selector: Selector
    pausing: bool
    racing: bool
    analysis: str
    forecast: Forecast
    throttled: _serving_pb2.Throttled
    colocated: _serving_pb2.Colocated
    narrowed: Narrowed
    team: str
    tags: _containers.ScalarMap[str, str]
    currency: str
    pause_reason: str
    def __init__(self, id: _Optional[str] = ..., name: _Optional[str] = ..., tune: _Optional[_Union[TuneSpec, _Mapping]] = ..., throttle: _Optional[_Union[_serving_pb2.ThrottleSpec, _Mapping]] = ..., colocate: _Optional[_Union[_serving_pb2.ColocateSpec, _Mapping]] = ..., created_at: _Optional[float] = ..., state: _Optional[_Union[JobState, str]] = ..., activity: _Optional[str] = ..., device_class: _Optional[str] = ..., progress: _Optional[_Union[Progress, _Mapping]] = ..., usage: _Optional[_Union[Usage, _Mapping]] = ..., result: _Optional[_Union[Result, _Mapping]] = ..., failure: _Optional[_Union[Failure, _Mapping]] = ..., owner: _Optional[str] = ..., group: _Optional[str] = ..., selector: _Optional[_Union[Selector, _Mapping]] = ..., pausing: _Optional[bool] = ..., racing: _Optional[bool] = ..., analysis: _Optional[str] = ..., forecast: _Optional[_Union[Forecast, _Mapping]] = ..., throttled: _Optional[_Union[_serving_pb2.Throttled, _Mapping]] = ..., colocated: _Optional[_Union[_serving_pb2.Colocated, _Mapping]] = ..., narrowed: _Optional[_Union[Narrowed, _Mapping]] = ..., team: _Optional[str] = ..., tags: _Optional[_Mapping[str, str]] = ..., currency: _Optional[str] = ..., pause_reason: _Optional[str] = ...) -> None: ...

class Event(_message.Message):
    __slots__ = ("number", "at", "kind", "message", "figures")
    class FiguresEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    AT_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    MESSAGE_FIELD_NUMBER: _ClassVar[int]
    FIGURES_FIELD_NUMBER: _ClassVar[int]
    number: int
    at: float
    kind: str
    message: str
    figures: _containers.ScalarMap[str, float]
    def __init__(self, number: _Optional[int] = ..., at: _Optional[float] = ..., kind: _Optional[str] = ..., message: _Optional[str] = ..., figures: _Optional[_Mapping[str, float]] = ...) -> None: ...

class Member(_message.Message):
    __slots__ = ("name", "tune", "labels", "tags")
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class TagsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    TUNE_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    TAGS_FIELD_NUMBER: _ClassVar[int]
    name: str
    tune: TuneSpec
    labels: _containers.ScalarMap[str, str]
    tags: _containers.ScalarMap[str, str]
    def __init__(self, name: _Optional[str] = ..., tune: _Optional[_Union[TuneSpec, _Mapping]] = ..., labels: _Optional[_Mapping[str, str]] = ..., tags: _Optional[_Mapping[str, str]] = ...) -> None: ...

class SubmitJobRequest(_message.Message):
    __slots__ = ("request_id", "name", "tune", "throttle", "colocate", "resume", "labels", "device_classes", "every_class", "spent_s", "others", "tags")
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class TagsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    REQUEST_ID_FIELD_NUMBER: _ClassVar[int]
    NAME_FIELD_NUMBER: _ClassVar[int]
    TUNE_FIELD_NUMBER: _ClassVar[int]
    THROTTLE_FIELD_NUMBER: _ClassVar[int]
    COLOCATE_FIELD_NUMBER: _ClassVar[int]
    RESUME_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_CLASSES_FIELD_NUMBER: _ClassVar[int]
    EVERY_CLASS_FIELD_NUMBER: _ClassVar[int]
    SPENT_S_FIELD_NUMBER: _ClassVar[int]
    OTHERS_FIELD_NUMBER: _ClassVar[int]
    TAGS_FIELD_NUMBER: _ClassVar[int]
    request_id: str
    name: str
    tune: TuneSpec
    throttle: _serving_pb2.ThrottleSpec
    colocate: _serving_pb2.ColocateSpec
    resume: bool
    labels: _containers.ScalarMap[str, str]
    device_classes: _containers.RepeatedScalarFieldContainer[str]
    every_class: bool
    spent_s: float
    others: _containers.RepeatedCompositeFieldContainer[Member]
    tags: _containers.ScalarMap[str, str]
    def __init__(self, request_id: _Optional[str] = ..., name: _Optional[str] = ..., tune: _Optional[_Union[TuneSpec, _Mapping]] = ..., throttle: _Optional[_Union[_serving_pb2.ThrottleSpec, _Mapping]] = ..., colocate: _Optional[_Union[_serving_pb2.ColocateSpec, _Mapping]] = ..., resume: _Optional[bool] = ..., labels: _Optional[_Mapping[str, str]] = ..., device_classes: _Optional[_Iterable[str]] = ..., every_class: _Optional[bool] = ..., spent_s: _Optional[float] = ..., others: _Optional[_Iterable[_Union[Member, _Mapping]]] = ..., tags: _Optional[_Mapping[str, str]] = ...) -> None: ...

class SubmitJobResponse(_message.Message):
    __slots__ = ("jobs",)
    JOBS_FIELD_NUMBER: _ClassVar[int]
    jobs: _containers.RepeatedCompositeFieldContainer[Job]
    def __init__(self, jobs: _Optional[_Iterable[_Union[Job, _Mapping]]] = ...) -> None: ...

class GetJobRequest(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class GetJobResponse(_message.Message):
    __slots__ = ("job",)
    JOB_FIELD_NUMBER: _ClassVar[int]
    job: Job
    def __init__(self, job: _Optional[_Union[Job, _Mapping]] = ...) -> None: ...

class WatchJobRequest(_message.Message):
    __slots__ = ("id", "after_event")
    ID_FIELD_NUMBER: _ClassVar[int]
    AFTER_EVENT_FIELD_NUMBER: _ClassVar[int]
    id: str
    after_event: int
    def __init__(self, id: _Optional[str] = ..., after_event: _Optional[int] = ...) -> None: ...

class WatchJobResponse(_message.Message):
    __slots__ = ("job", "events")
    JOB_FIELD_NUMBER: _ClassVar[int]
    EVENTS_FIELD_NUMBER: _ClassVar[int]
    job: Job
    events: _containers.RepeatedCompositeFieldContainer[Event]
    def __init__(self, job: _Optional[_Union[Job, _Mapping]] = ..., events: _Optional[_Iterable[_Union[Event, _Mapping]]] = ...) -> None: ...

class PauseJobRequest(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class PauseJobResponse(_message.Message):
    __slots__ = ("job",)
    JOB_FIELD_NUMBER: _ClassVar[int]
    job: Job
    def __init__(self, job: _Optional[_Union[Job, _Mapping]] = ...) -> None: ...

class ResumeJobRequest(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class ResumeJobResponse(_message.Message):
    __slots__ = ("job",)
    JOB_FIELD_NUMBER: _ClassVar[int]
    job: Job
    def __init__(self, job: _Optional[_Union[Job, _Mapping]] = ...) -> None: ...

class CancelJobRequest(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class CancelJobResponse(_message.Message):
    __slots__ = ("job",)
    JOB_FIELD_NUMBER: _ClassVar[int]
    job: Job
    def __init__(self, job: _Optional[_Union[Job, _Mapping]] = ...) -> None: ...

class DeleteJobRequest(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class DeleteJobResponse(_message.Message):
    __slots__ = ("job",)
    JOB_FIELD_NUMBER: _ClassVar[int]
    job: Job
    def __init__(self, job: _Optional[_Union[Job, _Mapping]] = ...) -> None: ...

class ListJobsRequest(_message.Message):
    __slots__ = ("page_size", "page_token", "owner", "state", "team")
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    TEAM_FIELD_NUMBER: _ClassVar[int]
    page_size: int
    page_token: str
    owner: str
    state: JobState
    team: str
    def __init__(self, page_size: _Optional[int] = ..., page_token: _Optional[str] = ..., owner: _Optional[str] = ..., state: _Optional[_Union[JobState, str]] = ..., team: _Optional[str] = ...) -> None: ...

class ListJobsResponse(_message.Message):
    __slots__ = ("jobs", "next_page_token")
    JOBS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    jobs: _containers.RepeatedCompositeFieldContainer[Job]
    next_page_token: str
    def __init__(self, jobs: _Optional[_Iterable[_Union[Job, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class DownloadResultRequest(_message.Message):
    __slots__ = ("id",)
    ID_FIELD_NUMBER: _ClassVar[int]
    id: str
    def __init__(self, id: _Optional[str] = ...) -> None: ...

class DownloadResultResponse(_message.Message):
    __slots__ = ("name", "digest", "chunk")
    NAME_FIELD_NUMBER: _ClassVar[int]
    DIGEST_FIELD_NUMBER: _ClassVar[int]
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    name: str
    digest: str
    chunk: bytes
    def __init__(self, name: _Optional[str] = ..., digest: _Optional[str] = ..., chunk: _Optional[bytes] = ...) -> None: ...

class MeasureModelRequest(_message.Message):
    __slots__ = ("files", "threads", "preferred_class", "selector", "target", "profile", "sizes")
    class FilesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class SizesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    FILES_FIELD_NUMBER: _ClassVar[int]
    THREADS_FIELD_NUMBER: _ClassVar[int]
    PREFERRED_CLASS_FIELD_NUMBER: _ClassVar[int]
    SELECTOR_FIELD_NUMBER: _ClassVar[int]
    TARGET_FIELD_NUMBER: _ClassVar[int]
    PROFILE_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    files: _containers.ScalarMap[str, str]
    threads: int
    preferred_class: str
    selector: Selector
    target: str
    profile: bool
    sizes: _containers.ScalarMap[str, int]
    def __init__(self, files: _Optional[_Mapping[str, str]] = ..., threads: _Optional[int] = ..., preferred_class: _Optional[str] = ..., selector: _Optional[_Union[Selector, _Mapping]] = ..., target: _Optional[str] = ..., profile: _Optional[bool] = ..., sizes: _Optional[_Mapping[str, int]] = ...) -> None: ...

class MeasureModelResponse(_message.Message):
    __slots__ = ("performance",)
    PERFORMANCE_FIELD_NUMBER: _ClassVar[int]
    performance: _types_pb2.Performance
    def __init__(self, performance: _Optional[_Union[_types_pb2.Performance, _Mapping]] = ...) -> None: ...

class DeviceStatus(_message.Message):
    __slots__ = ("id", "device_class", "state", "reason", "queued", "trials")
    ID_FIELD_NUMBER: _ClassVar[int]
    DEVICE_CLASS_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    QUEUED_FIELD_NUMBER: _ClassVar[int]
    TRIALS_FIELD_NUMBER: _ClassVar[int]
    id: str
    device_class: str
    state: DeviceState
    reason: str
    queued: int
    trials: int
    def __init__(self, id: _Optional[str] = ..., device_class: _Optional[str] = ..., state: _Optional[_Union[DeviceState, str]] = ..., reason: _Optional[str] = ..., queued: _Optional[int] = ..., trials: _Optional[int] = ...) -> None: ...

class AgentStatus(_message.Message):
    __slots__ = ("name", "address", "state", "reason", "devices", "description")
    NAME_FIELD_NUMBER: _ClassVar[int]
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    STATE_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    name: str
    address: str
    state: DeviceState
    reason: str
    devices: _containers.RepeatedCompositeFieldContainer[DeviceStatus]
    description: _types_pb2.Description
    def __init__(self, name: _Optional[str] = ..., address: _Optional[str] = ..., state: _Optional[_Union[DeviceState, str]] = ..., reason: _Optional[str] = ..., devices: _Optional[_Iterable[_Union[DeviceStatus, _Mapping]]] = ..., description: _Optional[_Union[_types_pb2.Description, _Mapping]] = ...) -> None: ...

class ListAgentsRequest(_message.Message):
    __slots__ = ("page_size", "page_token")
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    page_size: int
    page_token: str
    def __init__(self, page_size: _Optional[int] = ..., page_token: _Optional[str] = ...) -> None: ...

class ListAgentsResponse(_message.Message):
    __slots__ = ("agents", "next_page_token")
    AGENTS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    agents: _containers.RepeatedCompositeFieldContainer[AgentStatus]
    next_page_token: str
    def __init__(self, agents: _Optional[_Iterable[_Union[AgentStatus, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class DrainAgentRequest(_message.Message):
    __slots__ = ("agent", "undo")
    AGENT_FIELD_NUMBER: _ClassVar[int]
    UNDO_FIELD_NUMBER: _ClassVar[int]
    agent: str
    undo: bool
    def __init__(self, agent: _Optional[str] = ..., undo: _Optional[bool] = ...) -> None: ...

class DrainAgentResponse(_message.Message):
    __slots__ = ("agent",)
    AGENT_FIELD_NUMBER: _ClassVar[int]
    agent: AgentStatus
    def __init__(self, agent: _Optional[_Union[AgentStatus, _Mapping]] = ...) -> None: ...

class RegisterAgentRequest(_message.Message):
    __slots__ = ("address", "allocation")
    ADDRESS_FIELD_NUMBER: _ClassVar[int]
    ALLOCATION_FIELD_NUMBER: _ClassVar[int]
    address: str
    allocation: str
    def __init__(self, address: _Optional[str] = ..., allocation: _Optional[str] = ...) -> None: ...

class RegisterAgentResponse(_message.Message):
    __slots__ = ("stay",)
    STAY_FIELD_NUMBER: _ClassVar[int]
    stay: bool
    def __init__(self, stay: _Optional[bool] = ...) -> None: ...
