from trimfleet.proto.v1 import types_pb2 as _types_pb2
from google.protobuf.internal import containers as _containers
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class Control(_message.Message):
    __slots__ = ("name", "values")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    name: str
    values: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., values: _Optional[_Iterable[int]] = ...) -> None: ...

class Tenant(_message.Message):
    __slots__ = ("files", "rate", "gaps", "seed", "sizes", "target_ms")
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
    RATE_FIELD_NUMBER: _ClassVar[int]
    GAPS_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    TARGET_MS_FIELD_NUMBER: _ClassVar[int]
    files: _containers.ScalarMap[str, str]
    rate: float
    gaps: _containers.RepeatedScalarFieldContainer[float]
    seed: int
    sizes: _containers.ScalarMap[str, int]
    target_ms: float
    def __init__(self, files: _Optional[_Mapping[str, str]] = ..., rate: _Optional[float] = ..., gaps: _Optional[_Iterable[float]] = ..., seed: _Optional[int] = ..., sizes: _Optional[_Mapping[str, int]] = ..., target_ms: _Optional[float] = ...) -> None: ...

class Lane(_message.Message):
    __slots__ = ("threads", "tenants", "engine")
    THREADS_FIELD_NUMBER: _ClassVar[int]
    TENANTS_FIELD_NUMBER: _ClassVar[int]
    ENGINE_FIELD_NUMBER: _ClassVar[int]
    threads: int
    tenants: _containers.RepeatedCompositeFieldContainer[Tenant]
    engine: bool
    def __init__(self, threads: _Optional[int] = ..., tenants: _Optional[_Iterable[_Union[Tenant, _Mapping]]] = ..., engine: _Optional[bool] = ...) -> None: ...

class Load(_message.Message):
    __slots__ = ("lanes", "seconds", "percentile", "clocks")
    class ClocksEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    LANES_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    PERCENTILE_FIELD_NUMBER: _ClassVar[int]
    CLOCKS_FIELD_NUMBER: _ClassVar[int]
    lanes: _containers.RepeatedCompositeFieldContainer[Lane]
    seconds: float
    percentile: float
    clocks: _containers.ScalarMap[str, int]
    def __init__(self, lanes: _Optional[_Iterable[_Union[Lane, _Mapping]]] = ..., seconds: _Optional[float] = ..., percentile: _Optional[float] = ..., clocks: _Optional[_Mapping[str, int]] = ...) -> None: ...

class Served(_message.Message):
    __slots__ = ("calls", "per_second", "median_ms", "tail_ms", "service_ms", "busy_ms")
    CALLS_FIELD_NUMBER: _ClassVar[int]
    PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    MEDIAN_MS_FIELD_NUMBER: _ClassVar[int]
    TAIL_MS_FIELD_NUMBER: _ClassVar[int]
    SERVICE_MS_FIELD_NUMBER: _ClassVar[int]
    BUSY_MS_FIELD_NUMBER: _ClassVar[int]
    calls: int
    per_second: float
    median_ms: float
    tail_ms: float
    service_ms: _containers.RepeatedScalarFieldContainer[float]
    busy_ms: float
    def __init__(self, calls: _Optional[int] = ..., per_second: _Optional[float] = ..., median_ms: _Optional[float] = ..., tail_ms: _Optional[float] = ..., service_ms: _Optional[_Iterable[float]] = ..., busy_ms: _Optional[float] = ...) -> None: ...

class Loaded(_message.Message):
    __slots__ = ("served", "energy_mj", "energy_source", "price_per_hour", "price_per_kwh")
    SERVED_FIELD_NUMBER: _ClassVar[int]
    ENERGY_MJ_FIELD_NUMBER: _ClassVar[int]
    ENERGY_SOURCE_FIELD_NUMBER: _ClassVar[int]
    PRICE_PER_HOUR_FIELD_NUMBER: _ClassVar[int]
    PRICE_PER_KWH_FIELD_NUMBER: _ClassVar[int]
    served: _containers.RepeatedCompositeFieldContainer[Served]
    energy_mj: float
    energy_source: _types_pb2.EnergySource
    price_per_hour: float
    price_per_kwh: float
    def __init__(self, served: _Optional[_Iterable[_Union[Served, _Mapping]]] = ..., energy_mj: _Optional[float] = ..., energy_source: _Optional[_Union[_types_pb2.EnergySource, str]] = ..., price_per_hour: _Optional[float] = ..., price_per_kwh: _Optional[float] = ...) -> None: ...

class Variant(_message.Message):
    __slots__ = ("files", "folder", "batch", "threads", "device_class", "gpu", "sizes")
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
    FOLDER_FIELD_NUMBER: _ClassVar[int]
    BATCH_FIELD_NUMBER: _ClassVar[int]
    THREADS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_CLASS_FIELD_NUMBER: _ClassVar[int]
    GPU_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    files: _containers.ScalarMap[str, str]
    folder: str
    batch: int
    threads: int
    device_class: str
    gpu: bool
    sizes: _containers.ScalarMap[str, int]
    def __init__(self, files: _Optional[_Mapping[str, str]] = ..., folder: _Optional[str] = ..., batch: _Optional[int] = ..., threads: _Optional[int] = ..., device_class: _Optional[str] = ..., gpu: _Optional[bool] = ..., sizes: _Optional[_Mapping[str, int]] = ...) -> None: ...

class ServedModel(_message.Message):
    __slots__ = ("name", "variants", "slo_ms", "rate", "trace")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VARIANTS_FIELD_NUMBER: _ClassVar[int]
    SLO_MS_FIELD_NUMBER: _ClassVar[int]
    RATE_FIELD_NUMBER: _ClassVar[int]
    TRACE_FIELD_NUMBER: _ClassVar[int]
    name: str
    variants: _containers.RepeatedCompositeFieldContainer[Variant]
    slo_ms: float
    rate: float
    trace: str
    def __init__(self, name: _Optional[str] = ..., variants: _Optional[_Iterable[_Union[Variant, _Mapping]]] = ..., slo_ms: _Optional[float] = ..., rate: _Optional[float] = ..., trace: _Optional[str] = ...) -> None: ...

class Sampling(_message.Message):
    __slots__ = ("percentile", "seconds", "seed")
    PERCENTILE_FIELD_NUMBER: _ClassVar[int]
    SECONDS_FIELD_NUMBER: _ClassVar[int]
    SEED_FIELD_NUMBER: _ClassVar[int]
    percentile: float
    seconds: float
    seed: int
    def __init__(self, percentile: _Optional[float] = ..., seconds: _Optional[float] = ..., seed: _Optional[int] = ...) -> None: ...

class ThrottleSpec(_message.Message):
    __slots__ = ("model", "budget", "sampling")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    BUDGET_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    model: ServedModel
    budget: _types_pb2.Budget
    sampling: Sampling
    def __init__(self, model: _Optional[_Union[ServedModel, _Mapping]] = ..., budget: _Optional[_Union[_types_pb2.Budget, _Mapping]] = ..., sampling: _Optional[_Union[Sampling, _Mapping]] = ...) -> None: ...

class ColocateSpec(_message.Message):
    __slots__ = ("models", "device_classes", "budget", "sampling")
    MODELS_FIELD_NUMBER: _ClassVar[int]
    DEVICE_CLASSES_FIELD_NUMBER: _ClassVar[int]
    BUDGET_FIELD_NUMBER: _ClassVar[int]
    SAMPLING_FIELD_NUMBER: _ClassVar[int]
    models: _containers.RepeatedCompositeFieldContainer[ServedModel]
    device_classes: _containers.RepeatedScalarFieldContainer[str]
    budget: _types_pb2.Budget
    sampling: Sampling
    def __init__(self, models: _Optional[_Iterable[_Union[ServedModel, _Mapping]]] = ..., device_classes: _Optional[_Iterable[str]] = ..., budget: _Optional[_Union[_types_pb2.Budget, _Mapping]] = ..., sampling: _Optional[_Union[Sampling, _Mapping]] = ...) -> None: ...

class Point(_message.Message):
    __slots__ = ("setting", "median_ms", "tail_ms", "per_second", "energy_mj", "calls", "confirmed")
    class SettingEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    SETTING_FIELD_NUMBER: _ClassVar[int]
    MEDIAN_MS_FIELD_NUMBER: _ClassVar[int]
    TAIL_MS_FIELD_NUMBER: _ClassVar[int]
    PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    ENERGY_MJ_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    CONFIRMED_FIELD_NUMBER: _ClassVar[int]
    setting: _containers.ScalarMap[str, int]
    median_ms: float
    tail_ms: float
    per_second: float
    energy_mj: float
    calls: int
    confirmed: bool
    def __init__(self, setting: _Optional[_Mapping[str, int]] = ..., median_ms: _Optional[float] = ..., tail_ms: _Optional[float] = ..., per_second: _Optional[float] = ..., energy_mj: _Optional[float] = ..., calls: _Optional[int] = ..., confirmed: _Optional[bool] = ...) -> None: ...

class Throttled(_message.Message):
    __slots__ = ("agent", "controls", "left_out", "energy_source", "points", "default", "best", "meets_slo", "saving", "front", "folder", "apply", "undo", "sizes")
    class LeftOutEntry(_message.Message):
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
    AGENT_FIELD_NUMBER: _ClassVar[int]
    CONTROLS_FIELD_NUMBER: _ClassVar[int]
    LEFT_OUT_FIELD_NUMBER: _ClassVar[int]
    ENERGY_SOURCE_FIELD_NUMBER: _ClassVar[int]
    POINTS_FIELD_NUMBER: _ClassVar[int]
    DEFAULT_FIELD_NUMBER: _ClassVar[int]
    BEST_FIELD_NUMBER: _ClassVar[int]
    MEETS_SLO_FIELD_NUMBER: _ClassVar[int]
    SAVING_FIELD_NUMBER: _ClassVar[int]
    FRONT_FIELD_NUMBER: _ClassVar[int]
    FOLDER_FIELD_NUMBER: _ClassVar[int]
    APPLY_FIELD_NUMBER: _ClassVar[int]
    UNDO_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    agent: str
    controls: _containers.RepeatedCompositeFieldContainer[Control]
    left_out: _containers.ScalarMap[str, str]
    energy_source: _types_pb2.EnergySource
    points: _containers.RepeatedCompositeFieldContainer[Point]
    default: Point
    best: Point
    meets_slo: bool
    saving: float
    front: _containers.RepeatedCompositeFieldContainer[Point]
    folder: str
    apply: _containers.RepeatedScalarFieldContainer[str]
    undo: _containers.RepeatedScalarFieldContainer[str]
    sizes: _containers.ScalarMap[str, int]
    def __init__(self, agent: _Optional[str] = ..., controls: _Optional[_Iterable[_Union[Control, _Mapping]]] = ..., left_out: _Optional[_Mapping[str, str]] = ..., energy_source: _Optional[_Union[_types_pb2.EnergySource, str]] = ..., points: _Optional[_Iterable[_Union[Point, _Mapping]]] = ..., default: _Optional[_Union[Point, _Mapping]] = ..., best: _Optional[_Union[Point, _Mapping]] = ..., meets_slo: _Optional[bool] = ..., saving: _Optional[float] = ..., front: _Optional[_Iterable[_Union[Point, _Mapping]]] = ..., folder: _Optional[str] = ..., apply: _Optional[_Iterable[str]] = ..., undo: _Optional[_Iterable[str]] = ..., sizes: _Optional[_Mapping[str, int]] = ...) -> None: ...

class Share(_message.Message):
    __slots__ = ("models", "threads", "engine")
    MODELS_FIELD_NUMBER: _ClassVar[int]
    THREADS_FIELD_NUMBER: _ClassVar[int]
    ENGINE_FIELD_NUMBER: _ClassVar[int]
    models: _containers.RepeatedScalarFieldContainer[str]
    threads: int
    engine: bool
    def __init__(self, models: _Optional[_Iterable[str]] = ..., threads: _Optional[int] = ..., engine: _Optional[bool] = ...) -> None: ...

class Run(_message.Message):
    __slots__ = ("scale", "models", "served", "meets_slo", "energy_mj", "energy_source", "money")
    SCALE_FIELD_NUMBER: _ClassVar[int]
    MODELS_FIELD_NUMBER: _ClassVar[int]
    SERVED_FIELD_NUMBER: _ClassVar[int]
    MEETS_SLO_FIELD_NUMBER: _ClassVar[int]
    ENERGY_MJ_FIELD_NUMBER: _ClassVar[int]
    ENERGY_SOURCE_FIELD_NUMBER: _ClassVar[int]
    MONEY_FIELD_NUMBER: _ClassVar[int]
    scale: float
    models: _containers.RepeatedScalarFieldContainer[str]
    served: _containers.RepeatedCompositeFieldContainer[Served]
    meets_slo: bool
    energy_mj: float
    energy_source: _types_pb2.EnergySource
    money: float
    def __init__(self, scale: _Optional[float] = ..., models: _Optional[_Iterable[str]] = ..., served: _Optional[_Iterable[_Union[Served, _Mapping]]] = ..., meets_slo: _Optional[bool] = ..., energy_mj: _Optional[float] = ..., energy_source: _Optional[_Union[_types_pb2.EnergySource, str]] = ..., money: _Optional[float] = ...) -> None: ...

class Arrangement(_message.Message):
    __slots__ = ("device_class", "shares", "scale", "run", "service_ms", "price_per_hour")
    class ServiceMsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    DEVICE_CLASS_FIELD_NUMBER: _ClassVar[int]
    SHARES_FIELD_NUMBER: _ClassVar[int]
    SCALE_FIELD_NUMBER: _ClassVar[int]
    RUN_FIELD_NUMBER: _ClassVar[int]
    SERVICE_MS_FIELD_NUMBER: _ClassVar[int]
    PRICE_PER_HOUR_FIELD_NUMBER: _ClassVar[int]
    device_class: str
    shares: _containers.RepeatedCompositeFieldContainer[Share]
    scale: float
    run: Run
    service_ms: _containers.ScalarMap[str, float]
    price_per_hour: float
    def __init__(self, device_class: _Optional[str] = ..., shares: _Optional[_Iterable[_Union[Share, _Mapping]]] = ..., scale: _Optional[float] = ..., run: _Optional[_Union[Run, _Mapping]] = ..., service_ms: _Optional[_Mapping[str, float]] = ..., price_per_hour: _Optional[float] = ...) -> None: ...

class Placed(_message.Message):
    __slots__ = ("arrangement", "devices", "confirmation", "measured_scale", "command")
    ARRANGEMENT_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    CONFIRMATION_FIELD_NUMBER: _ClassVar[int]
    MEASURED_SCALE_FIELD_NUMBER: _ClassVar[int]
    COMMAND_FIELD_NUMBER: _ClassVar[int]
    arrangement: Arrangement
    devices: int
    confirmation: Run
    measured_scale: float
    command: str
    def __init__(self, arrangement: _Optional[_Union[Arrangement, _Mapping]] = ..., devices: _Optional[int] = ..., confirmation: _Optional[_Union[Run, _Mapping]] = ..., measured_scale: _Optional[float] = ..., command: _Optional[str] = ...) -> None: ...

class Colocated(_message.Message):
    __slots__ = ("arrangements", "placement", "confirmed", "priced", "cost", "apart_cost", "notes")
    ARRANGEMENTS_FIELD_NUMBER: _ClassVar[int]
    PLACEMENT_FIELD_NUMBER: _ClassVar[int]
    CONFIRMED_FIELD_NUMBER: _ClassVar[int]
    PRICED_FIELD_NUMBER: _ClassVar[int]
    COST_FIELD_NUMBER: _ClassVar[int]
    APART_COST_FIELD_NUMBER: _ClassVar[int]
    NOTES_FIELD_NUMBER: _ClassVar[int]
    arrangements: _containers.RepeatedCompositeFieldContainer[Arrangement]
    placement: _containers.RepeatedCompositeFieldContainer[Placed]
    confirmed: bool
    priced: bool
    cost: float
    apart_cost: float
    notes: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, arrangements: _Optional[_Iterable[_Union[Arrangement, _Mapping]]] = ..., placement: _Optional[_Iterable[_Union[Placed, _Mapping]]] = ..., confirmed: _Optional[bool] = ..., priced: _Optional[bool] = ..., cost: _Optional[float] = ..., apart_cost: _Optional[float] = ..., notes: _Optional[_Iterable[str]] = ...) -> None: ...
