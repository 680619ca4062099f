from trimfleet.proto.v1 import types_pb2 as _types_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Grouping(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    GROUPING_UNSPECIFIED: _ClassVar[Grouping]
    GROUPING_OWNER: _ClassVar[Grouping]
    GROUPING_LABEL: _ClassVar[Grouping]
    GROUPING_MODEL: _ClassVar[Grouping]
    GROUPING_TEAM: _ClassVar[Grouping]
    GROUPING_TAG: _ClassVar[Grouping]
GROUPING_UNSPECIFIED: Grouping
GROUPING_OWNER: Grouping
GROUPING_LABEL: Grouping
GROUPING_MODEL: Grouping
GROUPING_TEAM: Grouping
GROUPING_TAG: Grouping

class UsageTotal(_message.Message):
    __slots__ = ("key", "jobs", "failed", "trials", "wall_s", "device_s", "cpu_s", "measured_j", "estimated_j", "unmetered_s", "money", "currency")
    KEY_FIELD_NUMBER: _ClassVar[int]
    JOBS_FIELD_NUMBER: _ClassVar[int]
    FAILED_FIELD_NUMBER: _ClassVar[int]
    TRIALS_FIELD_NUMBER: _ClassVar[int]
    WALL_S_FIELD_NUMBER: _ClassVar[int]
    DEVICE_S_FIELD_NUMBER: _ClassVar[int]
    CPU_S_FIELD_NUMBER: _ClassVar[int]
    MEASURED_J_FIELD_NUMBER: _ClassVar[int]
    ESTIMATED_J_FIELD_NUMBER: _ClassVar[int]
    UNMETERED_S_FIELD_NUMBER: _ClassVar[int]
    MONEY_FIELD_NUMBER: _ClassVar[int]
    CURRENCY_FIELD_NUMBER: _ClassVar[int]
    key: str
    jobs: int
    failed: int
    trials: int
    wall_s: float
    device_s: float
    cpu_s: float
    measured_j: float
    estimated_j: float
    unmetered_s: float
    money: float
    currency: str
    def __init__(self, key: _Optional[str] = ..., jobs: _Optional[int] = ..., failed: _Optional[int] = ..., trials: _Optional[int] = ..., wall_s: _Optional[float] = ..., device_s: _Optional[float] = ..., cpu_s: _Optional[float] = ..., measured_j: _Optional[float] = ..., estimated_j: _Optional[float] = ..., unmetered_s: _Optional[float] = ..., money: _Optional[float] = ..., currency: _Optional[str] = ...) -> None: ...

class ListUsageRequest(_message.Message):
    __slots__ = ("since", "until", "by", "page_size", "page_token", "only_key")
    SINCE_FIELD_NUMBER: _ClassVar[int]
    UNTIL_FIELD_NUMBER: _ClassVar[int]
    BY_FIELD_NUMBER: _ClassVar[int]
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    ONLY_KEY_FIELD_NUMBER: _ClassVar[int]
    since: float
    until: float
    by: Grouping
    page_size: int
    page_token: str
    only_key: str
    def __init__(self, since: _Optional[float] = ..., until: _Optional[float] = ..., by: _Optional[_Union[Grouping, str]] = ..., page_size: _Optional[int] = ..., page_token: _Optional[str] = ..., only_key: _Optional[str] = ...) -> None: ...

class ListUsageResponse(_message.Message):
    __slots__ = ("totals", "next_page_token", "only_key")
    TOTALS_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    ONLY_KEY_FIELD_NUMBER: _ClassVar[int]
    totals: _containers.RepeatedCompositeFieldContainer[UsageTotal]
    next_page_token: str
    only_key: str
    def __init__(self, totals: _Optional[_Iterable[_Union[UsageTotal, _Mapping]]] = ..., next_page_token: _Optional[str] = ..., only_key: _Optional[str] = ...) -> None: ...

class JobTrial(_message.Message):
    __slots__ = ("number", "task", "trial")
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    TRIAL_FIELD_NUMBER: _ClassVar[int]
    number: int
    task: str
    trial: _types_pb2.Trial
    def __init__(self, number: _Optional[int] = ..., task: _Optional[str] = ..., trial: _Optional[_Union[_types_pb2.Trial, _Mapping]] = ...) -> None: ...

class ExportTrialsRequest(_message.Message):
    __slots__ = ("job",)
    JOB_FIELD_NUMBER: _ClassVar[int]
    job: str
    def __init__(self, job: _Optional[str] = ...) -> None: ...

class ExportTrialsResponse(_message.Message):
    __slots__ = ("trials",)
    TRIALS_FIELD_NUMBER: _ClassVar[int]
    trials: _containers.RepeatedCompositeFieldContainer[JobTrial]
    def __init__(self, trials: _Optional[_Iterable[_Union[JobTrial, _Mapping]]] = ...) -> None: ...

class Code(_message.Message):
    __slots__ = ("tir", "machine")
    TIR_FIELD_NUMBER: _ClassVar[int]
    MACHINE_FIELD_NUMBER: _ClassVar[int]
    tir: str
    machine: str
    def __init__(self, tir: _Optional[str] = ..., machine: _Optional[str] = ...) -> None: ...

class Explanation(_message.Message):
    __slots__ = ("task", "calls", "arguments", "winner", "trials", "latency_us", "over_first", "code", "problem")
    class ArgumentsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    TASK_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    WINNER_FIELD_NUMBER: _ClassVar[int]
    TRIALS_FIELD_NUMBER: _ClassVar[int]
    LATENCY_US_FIELD_NUMBER: _ClassVar[int]
    OVER_FIRST_FIELD_NUMBER: _ClassVar[int]
    CODE_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    task: str
    calls: int
    arguments: _containers.ScalarMap[str, int]
    winner: _types_pb2.Candidate
    trials: int
    latency_us: float
    over_first: float
    code: Code
    problem: str
    def __init__(self, task: _Optional[str] = ..., calls: _Optional[int] = ..., arguments: _Optional[_Mapping[str, int]] = ..., winner: _Optional[_Union[_types_pb2.Candidate, _Mapping]] = ..., trials: _Optional[int] = ..., latency_us: _Optional[float] = ..., over_first: _Optional[float] = ..., code: _Optional[_Union[Code, _Mapping]] = ..., problem: _Optional[str] = ...) -> None: ...

class ExplainTaskRequest(_message.Message):
    __slots__ = ("job", "task")
    JOB_FIELD_NUMBER: _ClassVar[int]
    TASK_FIELD_NUMBER: _ClassVar[int]
    job: str
    task: str
    def __init__(self, job: _Optional[str] = ..., task: _Optional[str] = ...) -> None: ...

class ExplainTaskResponse(_message.Message):
    __slots__ = ("explanation",)
    EXPLANATION_FIELD_NUMBER: _ClassVar[int]
    explanation: Explanation
    def __init__(self, explanation: _Optional[_Union[Explanation, _Mapping]] = ...) -> None: ...

class RepeatTrialRequest(_message.Message):
    __slots__ = ("job", "number", "timeout_s", "memory_bytes")
    JOB_FIELD_NUMBER: _ClassVar[int]
    NUMBER_FIELD_NUMBER: _ClassVar[int]
    TIMEOUT_S_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    job: str
    number: int
    timeout_s: float
    memory_bytes: int
    def __init__(self, job: _Optional[str] = ..., number: _Optional[int] = ..., timeout_s: _Optional[float] = ..., memory_bytes: _Optional[int] = ...) -> None: ...

class RepeatTrialResponse(_message.Message):
    __slots__ = ("before", "now")
    BEFORE_FIELD_NUMBER: _ClassVar[int]
    NOW_FIELD_NUMBER: _ClassVar[int]
    before: JobTrial
    now: _types_pb2.Trial
    def __init__(self, before: _Optional[_Union[JobTrial, _Mapping]] = ..., now: _Optional[_Union[_types_pb2.Trial, _Mapping]] = ...) -> None: ...

class ExportReportRequest(_message.Message):
    __slots__ = ("job",)
    JOB_FIELD_NUMBER: _ClassVar[int]
    job: str
    def __init__(self, job: _Optional[str] = ...) -> None: ...

class ExportReportResponse(_message.Message):
    __slots__ = ("chunk",)
    CHUNK_FIELD_NUMBER: _ClassVar[int]
    chunk: bytes
    def __init__(self, chunk: _Optional[bytes] = ...) -> None: ...

class RetimeModelRequest(_message.Message):
    __slots__ = ("job",)
    JOB_FIELD_NUMBER: _ClassVar[int]
    job: str
    def __init__(self, job: _Optional[str] = ...) -> None: ...

class RetimeModelResponse(_message.Message):
    __slots__ = ("evaluation",)
    EVALUATION_FIELD_NUMBER: _ClassVar[int]
    evaluation: _types_pb2.Evaluation
    def __init__(self, evaluation: _Optional[_Union[_types_pb2.Evaluation, _Mapping]] = ...) -> None: ...

class AuditEntry(_message.Message):
    __slots__ = ("at", "user", "team", "action", "job", "job_team", "detail")
    AT_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    TEAM_FIELD_NUMBER: _ClassVar[int]
    ACTION_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    JOB_TEAM_FIELD_NUMBER: _ClassVar[int]
    DETAIL_FIELD_NUMBER: _ClassVar[int]
    at: float
    user: str
    team: str
    action: str
    job: str
    job_team: str
    detail: str
    def __init__(self, at: _Optional[float] = ..., user: _Optional[str] = ..., team: _Optional[str] = ..., action: _Optional[str] = ..., job: _Optional[str] = ..., job_team: _Optional[str] = ..., detail: _Optional[str] = ...) -> None: ...

class ListAuditRequest(_message.Message):
    __slots__ = ("since", "until", "team", "user", "action", "job", "page_size", "page_token")
    SINCE_FIELD_NUMBER: _ClassVar[int]
    UNTIL_FIELD_NUMBER: _ClassVar[int]
    TEAM_FIELD_NUMBER: _ClassVar[int]
    USER_FIELD_NUMBER: _ClassVar[int]
    ACTION_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    PAGE_SIZE_FIELD_NUMBER: _ClassVar[int]
    PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    since: float
    until: float
    team: str
    user: str
    action: str
    job: str
    page_size: int
    page_token: str
    def __init__(self, since: _Optional[float] = ..., until: _Optional[float] = ..., team: _Optional[str] = ..., user: _Optional[str] = ..., action: _Optional[str] = ..., job: _Optional[str] = ..., page_size: _Optional[int] = ..., page_token: _Optional[str] = ...) -> None: ...

class ListAuditResponse(_message.Message):
    __slots__ = ("entries", "next_page_token")
    ENTRIES_FIELD_NUMBER: _ClassVar[int]
    NEXT_PAGE_TOKEN_FIELD_NUMBER: _ClassVar[int]
    entries: _containers.RepeatedCompositeFieldContainer[AuditEntry]
    next_page_token: str
    def __init__(self, entries: _Optional[_Iterable[_Union[AuditEntry, _Mapping]]] = ..., next_page_token: _Optional[str] = ...) -> None: ...
