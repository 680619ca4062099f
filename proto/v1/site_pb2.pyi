from trimfleet.proto.v1 import scheduler_pb2 as _scheduler_pb2
from trimfleet.proto.v1 import types_pb2 as _types_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class PoolStatus(_message.Message):
    __slots__ = ("name", "partition", "revocable", "price_per_hour", "max_agents", "wanted", "starting", "ready", "revocations", "start_up_s", "lifetime_s", "money", "retry_in_s", "reason", "currency")
    NAME_FIELD_NUMBER: _ClassVar[int]
    PARTITION_FIELD_NUMBER: _ClassVar[int]
    REVOCABLE_FIELD_NUMBER: _ClassVar[int]
    PRICE_PER_HOUR_FIELD_NUMBER: _ClassVar[int]
    MAX_AGENTS_FIELD_NUMBER: _ClassVar[int]
    WANTED_FIELD_NUMBER: _ClassVar[int]
    STARTING_FIELD_NUMBER: _ClassVar[int]
    READY_FIELD_NUMBER: _ClassVar[int]
    REVOCATIONS_FIELD_NUMBER: _ClassVar[int]
    START_UP_S_FIELD_NUMBER: _ClassVar[int]
    LIFETIME_S_FIELD_NUMBER: _ClassVar[int]
    MONEY_FIELD_NUMBER: _ClassVar[int]
    RETRY_IN_S_FIELD_NUMBER: _ClassVar[int]
    REASON_FIELD_NUMBER: _ClassVar[int]
    CURRENCY_FIELD_NUMBER: _ClassVar[int]
    name: str
    partition: str
    revocable: bool
    price_per_hour: float
    max_agents: int
    wanted: int
    starting: int
    ready: int
    revocations: int
    start_up_s: float
    lifetime_s: float
    money: float
    retry_in_s: float
    reason: str
    currency: str
    def __init__(self, name: _Optional[str] = ..., partition: _Optional[str] = ..., revocable: _Optional[bool] = ..., price_per_hour: _Optional[float] = ..., max_agents: _Optional[int] = ..., wanted: _Optional[int] = ..., starting: _Optional[int] = ..., ready: _Optional[int] = ..., revocations: _Optional[int] = ..., start_up_s: _Optional[float] = ..., lifetime_s: _Optional[float] = ..., money: _Optional[float] = ..., retry_in_s: _Optional[float] = ..., reason: _Optional[str] = ..., currency: _Optional[str] = ...) -> None: ...

class ListPoolsRequest(_message.Message):
    __slots__ = ("page_size", "page_token")
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    page_size: int
    page_token: str
    def __init__(self, page_size: _Optional[int] = ..., page_token: _Optional[str] = ...) -> None: ...

class ListPoolsResponse(_message.Message):
    __slots__ = ("pools", "next_page_token")
    POOLS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    pools: _containers.RepeatedCompositeFieldContainer[PoolStatus]
    next_page_token: str
    def __init__(self, pools: _Optional[_Iterable[_Union[PoolStatus, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class Allowance(_message.Message):
    __slots__ = ("used", "limit")
    USED_FIELD_NUMBER: _ClassVar[int]
    LIMIT_FIELD_NUMBER: _ClassVar[int]
    used: float
    limit: float
    def __init__(self, used: _Optional[float] = ..., limit: _Optional[float] = ...) -> None: ...

class Quota(_message.Message):
    __slots__ = ("team", "weight", "period", "renews_at", "currency", "stored_bytes", "running_jobs", "device_s", "energy_j", "money", "notes")
    TEAM_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    PERIOD_FIELD_NUMBER: _ClassVar[int]
    RENEWS_AT_FIELD_NUMBER: _ClassVar[int]
    CURRENCY_FIELD_NUMBER: _ClassVar[int]
    STORED_BYTES_FIELD_NUMBER: _ClassVar[int]
    RUNNING_JOBS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_S_FIELD_NUMBER: _ClassVar[int]
    ENERGY_J_FIELD_NUMBER: _ClassVar[int]
    MONEY_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    team: str
    weight: float
    period: str
    renews_at: float
    currency: str
    stored_bytes: Allowance
    running_jobs: Allowance
    device_s: Allowance
    energy_j: Allowance
    money: Allowance
    notes: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, team: _Optional[str] = ..., weight: _Optional[float] = ..., period: _Optional[str] = ..., renews_at: _Optional[float] = ..., currency: _Optional[str] = ..., stored_bytes: _Optional[_Union[Allowance, _Mapping]] = ..., running_jobs: _Optional[_Union[Allowance, _Mapping]] = ..., device_s: _Optional[_Union[Allowance, _Mapping]] = ..., energy_j: _Optional[_Union[Allowance, _Mapping]] = ..., money: _Optional[_Union[Allowance, _Mapping]] = ..., notes: _Optional[_Iterable[str]] = ...) -> None: ...

class ListQuotasRequest(_message.Message):
    __slots__ = ("page_size", "page_token")
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    page_size: int
    page_token: str
    def __init__(self, page_size: _Optional[int] = ..., page_token: _Optional[str] = ...) -> None: ...

class ListQuotasResponse(_message.Message):
    __slots__ = ("quotas", "next_page_token")
    QUOTAS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    quotas: _containers.RepeatedCompositeFieldContainer[Quota]
    next_page_token: str
    def __init__(self, quotas: _Optional[_Iterable[_Union[Quota, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...

class AnalyzeModelRequest(_message.Message):
    __slots__ = ("source", "options", "limits")
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    source: _types_pb2.Source
    options: _types_pb2.Options
    limits: _types_pb2.Limits
    def __init__(self, source: _Optional[_Union[_types_pb2.Source, _Mapping]] = ..., options: _Optional[_Union[_types_pb2.Options, _Mapping]] = ..., limits: _Optional[_Union[_types_pb2.Limits, _Mapping]] = ...) -> None: ...

class AnalyzeModelResponse(_message.Message):
    __slots__ = ("analysis",)
    ANALYSIS_FIELD_NUMBER: _ClassVar[int]
    analysis: _types_pb2.Analysis
    def __init__(self, analysis: _Optional[_Union[_types_pb2.Analysis, _Mapping]] = ...) -> None: ...

class Mix(_message.Message):
    __slots__ = ("agents", "time_s", "money", "meets_deadline", "revocations", "fixed", "device_class")
    class AgentsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    AGENTS_FIELD_NUMBER: _ClassVar[int]
    TIME_S_FIELD_NUMBER: _ClassVar[int]
    MONEY_FIELD_NUMBER: _ClassVar[int]
    MEETS_DEADLINE_FIELD_NUMBER: _ClassVar[int]
    REVOCATIONS_FIELD_NUMBER: _ClassVar[int]
    FIXED_FIELD_NUMBER: _ClassVar[int]
    DEVICE_CLASS_FIELD_NUMBER: _ClassVar[int]
    agents: _containers.ScalarMap[str, int]
    time_s: _scheduler_pb2.Range
    money: _scheduler_pb2.Range
    meets_deadline: bool
    revocations: float
    fixed: int
    device_class: str
    def __init__(self, agents: _Optional[_Mapping[str, int]] = ..., time_s: _Optional[_Union[_scheduler_pb2.Range, _Mapping]] = ..., money: _Optional[_Union[_scheduler_pb2.Range, _Mapping]] = ..., meets_deadline: _Optional[bool] = ..., revocations: _Optional[float] = ..., fixed: _Optional[int] = ..., device_class: _Optional[str] = ...) -> None: ...

class Plan(_message.Message):
    __slots__ = ("models", "deadline_s", "trials", "device_s", "mixes", "energy_j", "history", "currency")
    MODELS_FIELD_NUMBER: _ClassVar[int]
    DEADLINE_S_FIELD_NUMBER: _ClassVar[int]
    TRIALS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_S_FIELD_NUMBER: _ClassVar[int]
    MIXES_FIELD_NUMBER: _ClassVar[int]
    ENERGY_J_FIELD_NUMBER: _ClassVar[int]
    HISTORY_FIELD_NUMBER: _ClassVar[int]
    CURRENCY_FIELD_NUMBER: _ClassVar[int]
    models: _containers.RepeatedScalarFieldContainer[str]
    deadline_s: float
    trials: int
    device_s: _scheduler_pb2.Range
    mixes: _containers.RepeatedCompositeFieldContainer[Mix]
    energy_j: _scheduler_pb2.Range
    history: int
    currency: str
    def __init__(self, models: _Optional[_Iterable[str]] = ..., deadline_s: _Optional[float] = ..., trials: _Optional[int] = ..., device_s: _Optional[_Union[_scheduler_pb2.Range, _Mapping]] = ..., mixes: _Optional[_Iterable[_Union[Mix, _Mapping]]] = ..., energy_j: _Optional[_Union[_scheduler_pb2.Range, _Mapping]] = ..., history: _Optional[int] = ..., currency: _Optional[str] = ...) -> None: ...

class PlanJobsRequest(_message.Message):
    __slots__ = ("submission", "analyses")
    SUBMISSION_FIELD_NUMBER: _ClassVar[int]
    ANALYSES_FIELD_NUMBER: _ClassVar[int]
    submission: _scheduler_pb2.SubmitJobRequest
    analyses: _containers.RepeatedCompositeFieldContainer[_types_pb2.Analysis]
    def __init__(self, submission: _Optional[_Union[_scheduler_pb2.SubmitJobRequest, _Mapping]] = ..., analyses: _Optional[_Iterable[_Union[_types_pb2.Analysis, _Mapping]]] = ...) -> None: ...

class PlanJobsResponse(_message.Message):
    __slots__ = ("plans",)
    PLANS_FIELD_NUMBER: _ClassVar[int]
    plans: _containers.RepeatedCompositeFieldContainer[Plan]
    def __init__(self, plans: _Optional[_Iterable[_Union[Plan, _Mapping]]] = ...) -> None: ...
