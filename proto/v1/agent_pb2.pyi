from trimfleet.proto.v1 import history_pb2 as _history_pb2
from trimfleet.proto.v1 import serving_pb2 as _serving_pb2
from trimfleet.proto.v1 import types_pb2 as _types_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class DescribeRequest(_message.Message):
    __slots__ = ()
    def __init__(self) -> None: ...

class DescribeResponse(_message.Message):
    __slots__ = ("description", "joules")
    class JoulesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    DESCRIPTION_FIELD_NUMBER: _ClassVar[int]
    JOULES_FIELD_NUMBER: _ClassVar[int]
    description: _types_pb2.Description
    joules: _containers.ScalarMap[str, float]
    def __init__(self, description: _Optional[_Union[_types_pb2.Description, _Mapping]] = ..., joules: _Optional[_Mapping[str, float]] = ...) -> None: ...

class AnalyzeRequest(_message.Message):
    __slots__ = ("device", "threads", "source", "options", "limits", "left_out", "narrowing", "offers", "payer")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    THREADS_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    LEFT_OUT_FIELD_NUMBER: _ClassVar[int]
    NARROWING_FIELD_NUMBER: _ClassVar[int]
    OFFERS_FIELD_NUMBER: _ClassVar[int]
    PAYER_FIELD_NUMBER: _ClassVar[int]
    device: str
    threads: int
    source: _types_pb2.Source
    options: _types_pb2.Options
    limits: _types_pb2.Limits
    left_out: _types_pb2.LeftOut
    narrowing: _types_pb2.Narrowing
    offers: bool
    payer: _types_pb2.Payer
    def __init__(self, device: _Optional[str] = ..., threads: _Optional[int] = ..., source: _Optional[_Union[_types_pb2.Source, _Mapping]] = ..., options: _Optional[_Union[_types_pb2.Options, _Mapping]] = ..., limits: _Optional[_Union[_types_pb2.Limits, _Mapping]] = ..., left_out: _Optional[_Union[_types_pb2.LeftOut, _Mapping]] = ..., narrowing: _Optional[_Union[_types_pb2.Narrowing, _Mapping]] = ..., offers: _Optional[bool] = ..., payer: _Optional[_Union[_types_pb2.Payer, _Mapping]] = ...) -> None: ...

class AnalyzeResponse(_message.Message):
    __slots__ = ("analysis", "cost")
    ANALYSIS_FIELD_NUMBER: _ClassVar[int]
    COST_FIELD_NUMBER: _ClassVar[int]
    analysis: _types_pb2.Analysis
    cost: _types_pb2.Cost
    def __init__(self, analysis: _Optional[_Union[_types_pb2.Analysis, _Mapping]] = ..., cost: _Optional[_Union[_types_pb2.Cost, _Mapping]] = ...) -> None: ...

class MeasureRequest(_message.Message):
    __slots__ = ("device", "batch", "withdrawn", "site")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    WITHDRAWN_FIELD_NUMBER: _ClassVar[int]
    SITE_FIELD_NUMBER: _ClassVar[int]
    device: str
    batch: _containers.RepeatedCompositeFieldContainer[_types_pb2.Attempt]
    withdrawn: _containers.RepeatedScalarFieldContainer[str]
    site: str
    def __init__(self, device: _Optional[str] = ..., batch: _Optional[_Iterable[_Union[_types_pb2.Attempt, _Mapping]]] = ..., withdrawn: _Optional[_Iterable[str]] = ..., site: _Optional[str] = ...) -> None: ...

class MeasureResponse(_message.Message):
    __slots__ = ("attempt_id", "trial", "backed_off", "draining", "charges")
    ATTEMPT_ID_FIELD_NUMBER: _ClassVar[int]
    TRIAL_FIELD_NUMBER: _ClassVar[int]
    BACKED_OFF_FIELD_NUMBER: _ClassVar[int]
    DRAINING_FIELD_NUMBER: _ClassVar[int]
    CHARGES_FIELD_NUMBER: _ClassVar[int]
    attempt_id: str
    trial: _types_pb2.Trial
    backed_off: str
    draining: bool
    charges: _containers.RepeatedCompositeFieldContainer[_types_pb2.Charge]
    def __init__(self, attempt_id: _Optional[str] = ..., trial: _Optional[_Union[_types_pb2.Trial, _Mapping]] = ..., backed_off: _Optional[str] = ..., draining: _Optional[bool] = ..., charges: _Optional[_Iterable[_Union[_types_pb2.Charge, _Mapping]]] = ...) -> None: ...

class BuildRequest(_message.Message):
    __slots__ = ("device", "attempt", "cpu", "gpu")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    CPU_FIELD_NUMBER: _ClassVar[int]
    GPU_FIELD_NUMBER: _ClassVar[int]
    device: str
    attempt: _types_pb2.Attempt
    cpu: _types_pb2.Cpu
    gpu: _types_pb2.Gpu
    def __init__(self, device: _Optional[str] = ..., attempt: _Optional[_Union[_types_pb2.Attempt, _Mapping]] = ..., cpu: _Optional[_Union[_types_pb2.Cpu, _Mapping]] = ..., gpu: _Optional[_Union[_types_pb2.Gpu, _Mapping]] = ...) -> None: ...

class BuildResponse(_message.Message):
    __slots__ = ("outcome", "error", "kernel")
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    KERNEL_FIELD_NUMBER: _ClassVar[int]
    outcome: _types_pb2.Outcome
    error: str
    kernel: str
    def __init__(self, outcome: _Optional[_Union[_types_pb2.Outcome, str]] = ..., error: _Optional[str] = ..., kernel: _Optional[str] = ...) -> None: ...

class ShowCodeRequest(_message.Message):
    __slots__ = ("device", "attempt", "gpu")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    GPU_FIELD_NUMBER: _ClassVar[int]
    device: str
    attempt: _types_pb2.Attempt
    gpu: _types_pb2.Gpu
    def __init__(self, device: _Optional[str] = ..., attempt: _Optional[_Union[_types_pb2.Attempt, _Mapping]] = ..., gpu: _Optional[_Union[_types_pb2.Gpu, _Mapping]] = ...) -> None: ...

class ShowCodeResponse(_message.Message):
    __slots__ = ("code", "cost")
    CODE_FIELD_NUMBER: _ClassVar[int]
    COST_FIELD_NUMBER: _ClassVar[int]
    code: _history_pb2.Code
    cost: _types_pb2.Cost
    def __init__(self, code: _Optional[_Union[_history_pb2.Code, _Mapping]] = ..., cost: _Optional[_Union[_types_pb2.Cost, _Mapping]] = ...) -> None: ...

class RunRequest(_message.Message):
    __slots__ = ("device", "attempt", "kernel")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    ATTEMPT_FIELD_NUMBER: _ClassVar[int]
    KERNEL_FIELD_NUMBER: _ClassVar[int]
    device: str
    attempt: _types_pb2.Attempt
    kernel: str
    def __init__(self, device: _Optional[str] = ..., attempt: _Optional[_Union[_types_pb2.Attempt, _Mapping]] = ..., kernel: _Optional[str] = ...) -> None: ...

class RunResponse(_message.Message):
    __slots__ = ("trial",)
    TRIAL_FIELD_NUMBER: _ClassVar[int]
    trial: _types_pb2.Trial
    def __init__(self, trial: _Optional[_Union[_types_pb2.Trial, _Mapping]] = ...) -> None: ...

class ExerciseRequest(_message.Message):
    __slots__ = ("device", "files", "threads", "profile", "sizes", "payer")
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
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    THREADS_FIELD_NUMBER: _ClassVar[int]
    PROFILE_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    PAYER_FIELD_NUMBER: _ClassVar[int]
    device: str
    files: _containers.ScalarMap[str, str]
    threads: int
    profile: bool
    sizes: _containers.ScalarMap[str, int]
    payer: _types_pb2.Payer
    def __init__(self, device: _Optional[str] = ..., files: _Optional[_Mapping[str, str]] = ..., threads: _Optional[int] = ..., profile: _Optional[bool] = ..., sizes: _Optional[_Mapping[str, int]] = ..., payer: _Optional[_Union[_types_pb2.Payer, _Mapping]] = ...) -> None: ...

class ExerciseResponse(_message.Message):
    __slots__ = ("performance", "cost")
    PERFORMANCE_FIELD_NUMBER: _ClassVar[int]
    COST_FIELD_NUMBER: _ClassVar[int]
    performance: _types_pb2.Performance
    cost: _types_pb2.Cost
    def __init__(self, performance: _Optional[_Union[_types_pb2.Performance, _Mapping]] = ..., cost: _Optional[_Union[_types_pb2.Cost, _Mapping]] = ...) -> None: ...

class CalibrateRequest(_message.Message):
    __slots__ = ("device",)
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    device: str
    def __init__(self, device: _Optional[str] = ...) -> None: ...

class CalibrateResponse(_message.Message):
    __slots__ = ("calibration",)
    CALIBRATION_FIELD_NUMBER: _ClassVar[int]
    calibration: _types_pb2.Calibration
    def __init__(self, calibration: _Optional[_Union[_types_pb2.Calibration, _Mapping]] = ...) -> None: ...

class EvaluateRequest(_message.Message):
    __slots__ = ("device", "threads", "source", "selections", "deliver", "limits", "objective", "options", "left_out", "assess", "narrowing", "versions", "payer")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    THREADS_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    SELECTIONS_FIELD_NUMBER: _ClassVar[int]
    DELIVER_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    OBJECTIVE_FIELD_NUMBER: _ClassVar[int]
    OPTIONS_FIELD_NUMBER: _ClassVar[int]
    LEFT_OUT_FIELD_NUMBER: _ClassVar[int]
    ASSESS_FIELD_NUMBER: _ClassVar[int]
    NARROWING_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    PAYER_FIELD_NUMBER: _ClassVar[int]
    device: str
    threads: int
    source: _types_pb2.Source
    selections: _containers.RepeatedCompositeFieldContainer[_types_pb2.Selection]
    deliver: bool
    limits: _types_pb2.Limits
    objective: _types_pb2.Objective
    options: _types_pb2.Options
    left_out: _types_pb2.LeftOut
    assess: bool
    narrowing: _types_pb2.Narrowing
    versions: _types_pb2.VersionOffer
    payer: _types_pb2.Payer
    def __init__(self, device: _Optional[str] = ..., threads: _Optional[int] = ..., source: _Optional[_Union[_types_pb2.Source, _Mapping]] = ..., selections: _Optional[_Iterable[_Union[_types_pb2.Selection, _Mapping]]] = ..., deliver: _Optional[bool] = ..., limits: _Optional[_Union[_types_pb2.Limits, _Mapping]] = ..., objective: _Optional[_Union[_types_pb2.Objective, str]] = ..., options: _Optional[_Union[_types_pb2.Options, _Mapping]] = ..., left_out: _Optional[_Union[_types_pb2.LeftOut, _Mapping]] = ..., assess: _Optional[bool] = ..., narrowing: _Optional[_Union[_types_pb2.Narrowing, _Mapping]] = ..., versions: _Optional[_Union[_types_pb2.VersionOffer, _Mapping]] = ..., payer: _Optional[_Union[_types_pb2.Payer, _Mapping]] = ...) -> None: ...

class EvaluateResponse(_message.Message):
    __slots__ = ("evaluation", "cost", "run_s")
    EVALUATION_FIELD_NUMBER: _ClassVar[int]
    COST_FIELD_NUMBER: _ClassVar[int]
    RUN_S_FIELD_NUMBER: _ClassVar[int]
    evaluation: _types_pb2.Evaluation
    cost: _types_pb2.Cost
    run_s: float
    def __init__(self, evaluation: _Optional[_Union[_types_pb2.Evaluation, _Mapping]] = ..., cost: _Optional[_Union[_types_pb2.Cost, _Mapping]] = ..., run_s: _Optional[float] = ...) -> None: ...

class MeasureRooflineRequest(_message.Message):
    __slots__ = ("device", "threads", "weight_bytes", "payer")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    THREADS_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_BYTES_FIELD_NUMBER: _ClassVar[int]
    PAYER_FIELD_NUMBER: _ClassVar[int]
    device: str
    threads: int
    weight_bytes: int
    payer: _types_pb2.Payer
    def __init__(self, device: _Optional[str] = ..., threads: _Optional[int] = ..., weight_bytes: _Optional[int] = ..., payer: _Optional[_Union[_types_pb2.Payer, _Mapping]] = ...) -> None: ...

class MeasureRooflineResponse(_message.Message):
    __slots__ = ("roofline", "cost")
    ROOFLINE_FIELD_NUMBER: _ClassVar[int]
    COST_FIELD_NUMBER: _ClassVar[int]
    roofline: _types_pb2.Roofline
    cost: _types_pb2.Cost
    def __init__(self, roofline: _Optional[_Union[_types_pb2.Roofline, _Mapping]] = ..., cost: _Optional[_Union[_types_pb2.Cost, _Mapping]] = ...) -> None: ...

class ListControlsRequest(_message.Message):
    __slots__ = ("device",)
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    device: str
    def __init__(self, device: _Optional[str] = ...) -> None: ...

class ListControlsResponse(_message.Message):
    __slots__ = ("controls", "left_out", "energy_source", "energy_note")
    class LeftOutEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    CONTROLS_FIELD_NUMBER: _ClassVar[int]
    LEFT_OUT_FIELD_NUMBER: _ClassVar[int]
    ENERGY_SOURCE_FIELD_NUMBER: _ClassVar[int]
    ENERGY_NOTE_FIELD_NUMBER: _ClassVar[int]
    controls: _containers.RepeatedCompositeFieldContainer[_serving_pb2.Control]
    left_out: _containers.ScalarMap[str, str]
    energy_source: _types_pb2.EnergySource
    energy_note: str
    def __init__(self, controls: _Optional[_Iterable[_Union[_serving_pb2.Control, _Mapping]]] = ..., left_out: _Optional[_Mapping[str, str]] = ..., energy_source: _Optional[_Union[_types_pb2.EnergySource, str]] = ..., energy_note: _Optional[str] = ...) -> None: ...

class ServeRequest(_message.Message):
    __slots__ = ("device", "load", "payer")
    DEVICE_FIELD_NUMBER: _ClassVar[int]
    LOAD_FIELD_NUMBER: _ClassVar[int]
    PAYER_FIELD_NUMBER: _ClassVar[int]
    device: str
    load: _serving_pb2.Load
    payer: _types_pb2.Payer
    def __init__(self, device: _Optional[str] = ..., load: _Optional[_Union[_serving_pb2.Load, _Mapping]] = ..., payer: _Optional[_Union[_types_pb2.Payer, _Mapping]] = ...) -> None: ...

class ServeResponse(_message.Message):
    __slots__ = ("loaded", "cost")
    LOADED_FIELD_NUMBER: _ClassVar[int]
    COST_FIELD_NUMBER: _ClassVar[int]
    loaded: _serving_pb2.Loaded
    cost: _types_pb2.Cost
    def __init__(self, loaded: _Optional[_Union[_serving_pb2.Loaded, _Mapping]] = ..., cost: _Optional[_Union[_types_pb2.Cost, _Mapping]] = ...) -> None: ...
