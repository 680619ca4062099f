from google.protobuf.internal import containers as _containers
from google.protobuf.internal import enum_type_wrapper as _enum_type_wrapper
from google.protobuf import descriptor as _descriptor
from google.protobuf import message as _message
from collections.abc import Iterable as _Iterable, Mapping as _Mapping
from typing import ClassVar as _ClassVar, Optional as _Optional, Union as _Union

DESCRIPTOR: _descriptor.FileDescriptor

class EnergySource(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    ENERGY_SOURCE_UNSPECIFIED: _ClassVar[EnergySource]
    ENERGY_SOURCE_ABSENT: _ClassVar[EnergySource]
    ENERGY_SOURCE_MEASURED: _ClassVar[EnergySource]
    ENERGY_SOURCE_ESTIMATED: _ClassVar[EnergySource]

class Component(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    COMPONENT_UNSPECIFIED: _ClassVar[Component]
    COMPONENT_GPU: _ClassVar[Component]
    COMPONENT_CPU_PACKAGE: _ClassVar[Component]
    COMPONENT_DRAM: _ClassVar[Component]

class Phase(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PHASE_UNSPECIFIED: _ClassVar[Phase]
    PHASE_BUILD: _ClassVar[Phase]
    PHASE_RUN: _ClassVar[Phase]
    PHASE_SEARCH: _ClassVar[Phase]

class Objective(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    OBJECTIVE_UNSPECIFIED: _ClassVar[Objective]
    OBJECTIVE_LATENCY: _ClassVar[Objective]
    OBJECTIVE_ENERGY: _ClassVar[Objective]
    OBJECTIVE_EDP: _ClassVar[Objective]

class Outcome(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    OUTCOME_UNSPECIFIED: _ClassVar[Outcome]
    OUTCOME_OK: _ClassVar[Outcome]
    OUTCOME_INVALID: _ClassVar[Outcome]
    OUTCOME_COMPILE_ERROR: _ClassVar[Outcome]
    OUTCOME_RUNTIME_ERROR: _ClassVar[Outcome]
    OUTCOME_TIMEOUT: _ClassVar[Outcome]
    OUTCOME_OUT_OF_MEMORY: _ClassVar[Outcome]
    OUTCOME_WRONG_RESULT: _ClassVar[Outcome]

class Purpose(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PURPOSE_UNSPECIFIED: _ClassVar[Purpose]
    PURPOSE_SCREEN: _ClassVar[Purpose]
    PURPOSE_CONFIRM: _ClassVar[Purpose]
    PURPOSE_ENERGY: _ClassVar[Purpose]

class Precision(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    PRECISION_UNSPECIFIED: _ClassVar[Precision]
    PRECISION_OWN: _ClassVar[Precision]
    PRECISION_FLOAT32: _ClassVar[Precision]
    PRECISION_BFLOAT16: _ClassVar[Precision]
    PRECISION_INT8: _ClassVar[Precision]
    PRECISION_AUTO: _ClassVar[Precision]
    PRECISION_FLOAT16: _ClassVar[Precision]
    PRECISION_TF32: _ClassVar[Precision]

class SpaceKind(int, metaclass=_enum_type_wrapper.EnumTypeWrapper):
    __slots__ = ()
    SPACE_KIND_UNSPECIFIED: _ClassVar[SpaceKind]
    SPACE_KIND_OWN: _ClassVar[SpaceKind]
    SPACE_KIND_METASCHEDULE: _ClassVar[SpaceKind]
ENERGY_SOURCE_UNSPECIFIED: EnergySource
ENERGY_SOURCE_ABSENT: EnergySource
ENERGY_SOURCE_MEASURED: EnergySource
ENERGY_SOURCE_ESTIMATED: EnergySource
COMPONENT_UNSPECIFIED: Component
COMPONENT_GPU: Component
COMPONENT_CPU_PACKAGE: Component
COMPONENT_DRAM: Component
PHASE_UNSPECIFIED: Phase
PHASE_BUILD: Phase
PHASE_RUN: Phase
PHASE_SEARCH: Phase
OBJECTIVE_UNSPECIFIED: Objective
OBJECTIVE_LATENCY: Objective
OBJECTIVE_ENERGY: Objective
OBJECTIVE_EDP: Objective
OUTCOME_UNSPECIFIED: Outcome
OUTCOME_OK: Outcome
OUTCOME_INVALID: Outcome
OUTCOME_COMPILE_ERROR: Outcome
OUTCOME_RUNTIME_ERROR: Outcome
OUTCOME_TIMEOUT: Outcome
OUTCOME_OUT_OF_MEMORY: Outcome
OUTCOME_WRONG_RESULT: Outcome
PURPOSE_UNSPECIFIED: Purpose
PURPOSE_SCREEN: Purpose
PURPOSE_CONFIRM: Purpose
PURPOSE_ENERGY: Purpose
PRECISION_UNSPECIFIED: Precision
PRECISION_OWN: Precision
PRECISION_FLOAT32: Precision
PRECISION_BFLOAT16: Precision
PRECISION_INT8: Precision
PRECISION_AUTO: Precision
PRECISION_FLOAT16: Precision
PRECISION_TF32: Precision
SPACE_KIND_UNSPECIFIED: SpaceKind
SPACE_KIND_OWN: SpaceKind
SPACE_KIND_METASCHEDULE: SpaceKind

class Candidate(_message.Message):
    __slots__ = ("workload", "sketch", "version", "knobs")
    class KnobsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    WORKLOAD_FIELD_NUMBER: _ClassVar[int]
    SKETCH_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    KNOBS_FIELD_NUMBER: _ClassVar[int]
    workload: str
    sketch: str
    version: int
    knobs: _containers.ScalarMap[str, int]
    def __init__(self, workload: _Optional[str] = ..., sketch: _Optional[str] = ..., version: _Optional[int] = ..., knobs: _Optional[_Mapping[str, int]] = ...) -> None: ...

class Knob(_message.Message):
    __slots__ = ("name", "values")
    NAME_FIELD_NUMBER: _ClassVar[int]
    VALUES_FIELD_NUMBER: _ClassVar[int]
    name: str
    values: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., values: _Optional[_Iterable[int]] = ...) -> None: ...

class Sketch(_message.Message):
    __slots__ = ("name", "version", "knobs", "traits")
    class TraitsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    VERSION_FIELD_NUMBER: _ClassVar[int]
    KNOBS_FIELD_NUMBER: _ClassVar[int]
    TRAITS_FIELD_NUMBER: _ClassVar[int]
    name: str
    version: int
    knobs: _containers.RepeatedCompositeFieldContainer[Knob]
    traits: _containers.ScalarMap[str, int]
    def __init__(self, name: _Optional[str] = ..., version: _Optional[int] = ..., knobs: _Optional[_Iterable[_Union[Knob, _Mapping]]] = ..., traits: _Optional[_Mapping[str, int]] = ...) -> None: ...

class Space(_message.Message):
    __slots__ = ("sketches", "starts", "fallback", "errors", "one_sketch")
    class ErrorsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    SKETCHES_FIELD_NUMBER: _ClassVar[int]
    STARTS_FIELD_NUMBER: _ClassVar[int]
    FALLBACK_FIELD_NUMBER: _ClassVar[int]
    ERRORS_FIELD_NUMBER: _ClassVar[int]
    ONE_SKETCH_FIELD_NUMBER: _ClassVar[int]
    sketches: _containers.RepeatedCompositeFieldContainer[Sketch]
    starts: _containers.RepeatedCompositeFieldContainer[Candidate]
    fallback: Candidate
    errors: _containers.ScalarMap[str, str]
    one_sketch: bool
    def __init__(self, sketches: _Optional[_Iterable[_Union[Sketch, _Mapping]]] = ..., starts: _Optional[_Iterable[_Union[Candidate, _Mapping]]] = ..., fallback: _Optional[_Union[Candidate, _Mapping]] = ..., errors: _Optional[_Mapping[str, str]] = ..., one_sketch: _Optional[bool] = ...) -> None: ...

class SketchFailure(_message.Message):
    __slots__ = ("sketch", "tasks", "error")
    SKETCH_FIELD_NUMBER: _ClassVar[int]
    TASKS_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    sketch: str
    tasks: _containers.RepeatedScalarFieldContainer[str]
    error: str
    def __init__(self, sketch: _Optional[str] = ..., tasks: _Optional[_Iterable[str]] = ..., error: _Optional[str] = ...) -> None: ...

class Task(_message.Message):
    __slots__ = ("name", "workload", "definition", "kind", "weight", "flops", "moved_bytes", "space", "arguments", "weight_bytes", "precision", "scale", "versions")
    class ArgumentsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    WORKLOAD_FIELD_NUMBER: _ClassVar[int]
    DEFINITION_FIELD_NUMBER: _ClassVar[int]
    KIND_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    FLOPS_FIELD_NUMBER: _ClassVar[int]
    MOVED_BYTES_FIELD_NUMBER: _ClassVar[int]
    SPACE_FIELD_NUMBER: _ClassVar[int]
    ARGUMENTS_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_BYTES_FIELD_NUMBER: _ClassVar[int]
    PRECISION_FIELD_NUMBER: _ClassVar[int]
    SCALE_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    name: str
    workload: str
    definition: bytes
    kind: str
    weight: int
    flops: int
    moved_bytes: int
    space: Space
    arguments: _containers.ScalarMap[str, int]
    weight_bytes: int
    precision: Precision
    scale: float
    versions: int
    def __init__(self, name: _Optional[str] = ..., workload: _Optional[str] = ..., definition: _Optional[bytes] = ..., kind: _Optional[str] = ..., weight: _Optional[int] = ..., flops: _Optional[int] = ..., moved_bytes: _Optional[int] = ..., space: _Optional[_Union[Space, _Mapping]] = ..., arguments: _Optional[_Mapping[str, int]] = ..., weight_bytes: _Optional[int] = ..., precision: _Optional[_Union[Precision, str]] = ..., scale: _Optional[float] = ..., versions: _Optional[int] = ...) -> None: ...

class Energy(_message.Message):
    __slots__ = ("component", "phase", "source", "method", "joules")
    COMPONENT_FIELD_NUMBER: _ClassVar[int]
    PHASE_FIELD_NUMBER: _ClassVar[int]
    SOURCE_FIELD_NUMBER: _ClassVar[int]
    METHOD_FIELD_NUMBER: _ClassVar[int]
    JOULES_FIELD_NUMBER: _ClassVar[int]
    component: Component
    phase: Phase
    source: EnergySource
    method: str
    joules: float
    def __init__(self, component: _Optional[_Union[Component, str]] = ..., phase: _Optional[_Union[Phase, str]] = ..., source: _Optional[_Union[EnergySource, str]] = ..., method: _Optional[str] = ..., joules: _Optional[float] = ...) -> None: ...

class Cost(_message.Message):
    __slots__ = ("cpu_s", "wall_s", "device_s", "unmetered_s", "energy", "money", "build_s")
    CPU_S_FIELD_NUMBER: _ClassVar[int]
    WALL_S_FIELD_NUMBER: _ClassVar[int]
    DEVICE_S_FIELD_NUMBER: _ClassVar[int]
    UNMETERED_S_FIELD_NUMBER: _ClassVar[int]
    ENERGY_FIELD_NUMBER: _ClassVar[int]
    MONEY_FIELD_NUMBER: _ClassVar[int]
    BUILD_S_FIELD_NUMBER: _ClassVar[int]
    cpu_s: float
    wall_s: float
    device_s: float
    unmetered_s: float
    energy: _containers.RepeatedCompositeFieldContainer[Energy]
    money: float
    build_s: float
    def __init__(self, cpu_s: _Optional[float] = ..., wall_s: _Optional[float] = ..., device_s: _Optional[float] = ..., unmetered_s: _Optional[float] = ..., energy: _Optional[_Iterable[_Union[Energy, _Mapping]]] = ..., money: _Optional[float] = ..., build_s: _Optional[float] = ...) -> None: ...

class Limits(_message.Message):
    __slots__ = ("timeout_s", "memory_bytes")
    TIMEOUT_S_FIELD_NUMBER: _ClassVar[int]
    MEMORY_BYTES_FIELD_NUMBER: _ClassVar[int]
    timeout_s: float
    memory_bytes: int
    def __init__(self, timeout_s: _Optional[float] = ..., memory_bytes: _Optional[int] = ...) -> None: ...

class Conditions(_message.Message):
    __slots__ = ("threads", "footprint_bytes", "objective")
    THREADS_FIELD_NUMBER: _ClassVar[int]
    FOOTPRINT_BYTES_FIELD_NUMBER: _ClassVar[int]
    OBJECTIVE_FIELD_NUMBER: _ClassVar[int]
    threads: int
    footprint_bytes: int
    objective: Objective
    def __init__(self, threads: _Optional[int] = ..., footprint_bytes: _Optional[int] = ..., objective: _Optional[_Union[Objective, str]] = ...) -> None: ...

class Attempt(_message.Message):
    __slots__ = ("id", "candidate", "definition", "conditions", "limits", "rival", "payer")
    ID_FIELD_NUMBER: _ClassVar[int]
    CANDIDATE_FIELD_NUMBER: _ClassVar[int]
    DEFINITION_FIELD_NUMBER: _ClassVar[int]
    CONDITIONS_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    RIVAL_FIELD_NUMBER: _ClassVar[int]
    PAYER_FIELD_NUMBER: _ClassVar[int]
    id: str
    candidate: Candidate
    definition: bytes
    conditions: Conditions
    limits: Limits
    rival: Candidate
    payer: Payer
    def __init__(self, id: _Optional[str] = ..., candidate: _Optional[_Union[Candidate, _Mapping]] = ..., definition: _Optional[bytes] = ..., conditions: _Optional[_Union[Conditions, _Mapping]] = ..., limits: _Optional[_Union[Limits, _Mapping]] = ..., rival: _Optional[_Union[Candidate, _Mapping]] = ..., payer: _Optional[_Union[Payer, _Mapping]] = ...) -> None: ...

class Measurement(_message.Message):
    __slots__ = ("purpose", "latency_us", "runs", "ratio", "energy_uj", "energy_ratio")
    PURPOSE_FIELD_NUMBER: _ClassVar[int]
    LATENCY_US_FIELD_NUMBER: _ClassVar[int]
    RUNS_FIELD_NUMBER: _ClassVar[int]
    RATIO_FIELD_NUMBER: _ClassVar[int]
    ENERGY_UJ_FIELD_NUMBER: _ClassVar[int]
    ENERGY_RATIO_FIELD_NUMBER: _ClassVar[int]
    purpose: Purpose
    latency_us: float
    runs: int
    ratio: float
    energy_uj: float
    energy_ratio: float
    def __init__(self, purpose: _Optional[_Union[Purpose, str]] = ..., latency_us: _Optional[float] = ..., runs: _Optional[int] = ..., ratio: _Optional[float] = ..., energy_uj: _Optional[float] = ..., energy_ratio: _Optional[float] = ...) -> None: ...

class Trial(_message.Message):
    __slots__ = ("candidate", "outcome", "conditions", "limits", "agent", "error", "measurements", "rival", "cost", "resources", "flags")
    class ResourcesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    CANDIDATE_FIELD_NUMBER: _ClassVar[int]
    OUTCOME_FIELD_NUMBER: _ClassVar[int]
    CONDITIONS_FIELD_NUMBER: _ClassVar[int]
    LIMITS_FIELD_NUMBER: _ClassVar[int]
    AGENT_FIELD_NUMBER: _ClassVar[int]
    ERROR_FIELD_NUMBER: _ClassVar[int]
    MEASUREMENTS_FIELD_NUMBER: _ClassVar[int]
    RIVAL_FIELD_NUMBER: _ClassVar[int]
    COST_FIELD_NUMBER: _ClassVar[int]
    RESOURCES_FIELD_NUMBER: _ClassVar[int]
    FLAGS_FIELD_NUMBER: _ClassVar[int]
    candidate: Candidate
    outcome: Outcome
    conditions: Conditions
    limits: Limits
    agent: str
    error: str
    measurements: _containers.RepeatedCompositeFieldContainer[Measurement]
    rival: Candidate
    cost: Cost
    resources: _containers.ScalarMap[str, int]
    flags: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, candidate: _Optional[_Union[Candidate, _Mapping]] = ..., outcome: _Optional[_Union[Outcome, str]] = ..., conditions: _Optional[_Union[Conditions, _Mapping]] = ..., limits: _Optional[_Union[Limits, _Mapping]] = ..., agent: _Optional[str] = ..., error: _Optional[str] = ..., measurements: _Optional[_Iterable[_Union[Measurement, _Mapping]]] = ..., rival: _Optional[_Union[Candidate, _Mapping]] = ..., cost: _Optional[_Union[Cost, _Mapping]] = ..., resources: _Optional[_Mapping[str, int]] = ..., flags: _Optional[_Iterable[str]] = ...) -> None: ...

class Cpu(_message.Message):
    __slots__ = ("model", "isa", "l1_bytes", "l2_bytes", "l3_bytes", "smt")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    ISA_FIELD_NUMBER: _ClassVar[int]
    L1_BYTES_FIELD_NUMBER: _ClassVar[int]
    L2_BYTES_FIELD_NUMBER: _ClassVar[int]
    L3_BYTES_FIELD_NUMBER: _ClassVar[int]
    SMT_FIELD_NUMBER: _ClassVar[int]
    model: str
    isa: str
    l1_bytes: int
    l2_bytes: int
    l3_bytes: int
    smt: bool
    def __init__(self, model: _Optional[str] = ..., isa: _Optional[str] = ..., l1_bytes: _Optional[int] = ..., l2_bytes: _Optional[int] = ..., l3_bytes: _Optional[int] = ..., smt: _Optional[bool] = ...) -> None: ...

class Gpu(_message.Message):
    __slots__ = ("model", "arch", "multiprocessors", "power_limit_w", "warp", "max_threads", "shared_bytes", "registers")
    MODEL_FIELD_NUMBER: _ClassVar[int]
    ARCH_FIELD_NUMBER: _ClassVar[int]
    MULTIPROCESSORS_FIELD_NUMBER: _ClassVar[int]
    POWER_LIMIT_W_FIELD_NUMBER: _ClassVar[int]
    WARP_FIELD_NUMBER: _ClassVar[int]
    MAX_THREADS_FIELD_NUMBER: _ClassVar[int]
    SHARED_BYTES_FIELD_NUMBER: _ClassVar[int]
    REGISTERS_FIELD_NUMBER: _ClassVar[int]
    model: str
    arch: str
    multiprocessors: int
    power_limit_w: int
    warp: int
    max_threads: int
    shared_bytes: int
    registers: int
    def __init__(self, model: _Optional[str] = ..., arch: _Optional[str] = ..., multiprocessors: _Optional[int] = ..., power_limit_w: _Optional[int] = ..., warp: _Optional[int] = ..., max_threads: _Optional[int] = ..., shared_bytes: _Optional[int] = ..., registers: _Optional[int] = ...) -> None: ...

class Device(_message.Message):
    __slots__ = ("id", "cpu", "cores", "threads", "compiler", "gpu", "extensions")
    ID_FIELD_NUMBER: _ClassVar[int]
    CPU_FIELD_NUMBER: _ClassVar[int]
    CORES_FIELD_NUMBER: _ClassVar[int]
    THREADS_FIELD_NUMBER: _ClassVar[int]
    COMPILER_FIELD_NUMBER: _ClassVar[int]
    GPU_FIELD_NUMBER: _ClassVar[int]
    EXTENSIONS_FIELD_NUMBER: _ClassVar[int]
    id: str
    cpu: Cpu
    cores: _containers.RepeatedScalarFieldContainer[int]
    threads: int
    compiler: str
    gpu: Gpu
    extensions: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, id: _Optional[str] = ..., cpu: _Optional[_Union[Cpu, _Mapping]] = ..., cores: _Optional[_Iterable[int]] = ..., threads: _Optional[int] = ..., compiler: _Optional[str] = ..., gpu: _Optional[_Union[Gpu, _Mapping]] = ..., extensions: _Optional[_Iterable[str]] = ...) -> None: ...

class Calibration(_message.Message):
    __slots__ = ("latency_us", "noise")
    LATENCY_US_FIELD_NUMBER: _ClassVar[int]
    NOISE_FIELD_NUMBER: _ClassVar[int]
    latency_us: float
    noise: float
    def __init__(self, latency_us: _Optional[float] = ..., noise: _Optional[float] = ...) -> None: ...

class Versions(_message.Message):
    __slots__ = ("protocol", "trimfleet", "compiler", "driver", "sketches")
    class SketchesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    PROTOCOL_FIELD_NUMBER: _ClassVar[int]
    TRIMFLEET_FIELD_NUMBER: _ClassVar[int]
    COMPILER_FIELD_NUMBER: _ClassVar[int]
    DRIVER_FIELD_NUMBER: _ClassVar[int]
    SKETCHES_FIELD_NUMBER: _ClassVar[int]
    protocol: int
    trimfleet: str
    compiler: str
    driver: str
    sketches: _containers.ScalarMap[str, int]
    def __init__(self, protocol: _Optional[int] = ..., trimfleet: _Optional[str] = ..., compiler: _Optional[str] = ..., driver: _Optional[str] = ..., sketches: _Optional[_Mapping[str, int]] = ...) -> None: ...

class Description(_message.Message):
    __slots__ = ("name", "instance", "devices", "labels", "versions", "isolation", "problem", "energy_source", "energy_note", "metered_gpus", "revocable", "allows_clocks", "max_batch", "runs_engine", "currency", "unpriced")
    class LabelsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class IsolationEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: bool
        def __init__(self, key: _Optional[str] = ..., value: _Optional[bool] = ...) -> None: ...
    NAME_FIELD_NUMBER: _ClassVar[int]
    INSTANCE_FIELD_NUMBER: _ClassVar[int]
    DEVICES_FIELD_NUMBER: _ClassVar[int]
    LABELS_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    ISOLATION_FIELD_NUMBER: _ClassVar[int]
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    ENERGY_SOURCE_FIELD_NUMBER: _ClassVar[int]
    ENERGY_NOTE_FIELD_NUMBER: _ClassVar[int]
    METERED_GPUS_FIELD_NUMBER: _ClassVar[int]
    REVOCABLE_FIELD_NUMBER: _ClassVar[int]
    ALLOWS_CLOCKS_FIELD_NUMBER: _ClassVar[int]
    MAX_BATCH_FIELD_NUMBER: _ClassVar[int]
    RUNS_ENGINE_FIELD_NUMBER: _ClassVar[int]
    CURRENCY_FIELD_NUMBER: _ClassVar[int]
    UNPRICED_FIELD_NUMBER: _ClassVar[int]
    name: str
    instance: str
    devices: _containers.RepeatedCompositeFieldContainer[Device]
    labels: _containers.ScalarMap[str, str]
    versions: Versions
    isolation: _containers.ScalarMap[str, bool]
    problem: str
    energy_source: EnergySource
    energy_note: str
    metered_gpus: _containers.RepeatedScalarFieldContainer[str]
    revocable: bool
    allows_clocks: bool
    max_batch: int
    runs_engine: bool
    currency: str
    unpriced: bool
    def __init__(self, name: _Optional[str] = ..., instance: _Optional[str] = ..., devices: _Optional[_Iterable[_Union[Device, _Mapping]]] = ..., labels: _Optional[_Mapping[str, str]] = ..., versions: _Optional[_Union[Versions, _Mapping]] = ..., isolation: _Optional[_Mapping[str, bool]] = ..., problem: _Optional[str] = ..., energy_source: _Optional[_Union[EnergySource, str]] = ..., energy_note: _Optional[str] = ..., metered_gpus: _Optional[_Iterable[str]] = ..., revocable: _Optional[bool] = ..., allows_clocks: _Optional[bool] = ..., max_batch: _Optional[int] = ..., runs_engine: _Optional[bool] = ..., currency: _Optional[str] = ..., unpriced: _Optional[bool] = ...) -> None: ...

class InputShape(_message.Message):
    __slots__ = ("name", "sizes")
    NAME_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    name: str
    sizes: _containers.RepeatedScalarFieldContainer[int]
    def __init__(self, name: _Optional[str] = ..., sizes: _Optional[_Iterable[int]] = ...) -> None: ...

class LeftOut(_message.Message):
    __slots__ = ("wrong_nodes", "slow_operators")
    WRONG_NODES_FIELD_NUMBER: _ClassVar[int]
    SLOW_OPERATORS_FIELD_NUMBER: _ClassVar[int]
    wrong_nodes: _containers.RepeatedScalarFieldContainer[str]
    slow_operators: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, wrong_nodes: _Optional[_Iterable[str]] = ..., slow_operators: _Optional[_Iterable[str]] = ...) -> None: ...

class Axis(_message.Message):
    __slots__ = ("input", "index")
    INPUT_FIELD_NUMBER: _ClassVar[int]
    INDEX_FIELD_NUMBER: _ClassVar[int]
    input: str
    index: int
    def __init__(self, input: _Optional[str] = ..., index: _Optional[int] = ...) -> None: ...

class SizeRange(_message.Message):
    __slots__ = ("name", "low", "high", "axes", "terms")
    NAME_FIELD_NUMBER: _ClassVar[int]
    LOW_FIELD_NUMBER: _ClassVar[int]
    HIGH_FIELD_NUMBER: _ClassVar[int]
    AXES_FIELD_NUMBER: _ClassVar[int]
    TERMS_FIELD_NUMBER: _ClassVar[int]
    name: str
    low: int
    high: int
    axes: _containers.RepeatedCompositeFieldContainer[Axis]
    terms: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, name: _Optional[str] = ..., low: _Optional[int] = ..., high: _Optional[int] = ..., axes: _Optional[_Iterable[_Union[Axis, _Mapping]]] = ..., terms: _Optional[_Iterable[str]] = ...) -> None: ...

class Usual(_message.Message):
    __slots__ = ("sizes", "weight")
    class SizesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    SIZES_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    sizes: _containers.ScalarMap[str, int]
    weight: float
    def __init__(self, sizes: _Optional[_Mapping[str, int]] = ..., weight: _Optional[float] = ...) -> None: ...

class Source(_message.Message):
    __slots__ = ("blob", "shapes", "weights", "sample", "exposed", "calibration", "ranges", "usual")
    BLOB_FIELD_NUMBER: _ClassVar[int]
    SHAPES_FIELD_NUMBER: _ClassVar[int]
    WEIGHTS_FIELD_NUMBER: _ClassVar[int]
    SAMPLE_FIELD_NUMBER: _ClassVar[int]
    EXPOSED_FIELD_NUMBER: _ClassVar[int]
    CALIBRATION_FIELD_NUMBER: _ClassVar[int]
    RANGES_FIELD_NUMBER: _ClassVar[int]
    USUAL_FIELD_NUMBER: _ClassVar[int]
    blob: str
    shapes: _containers.RepeatedCompositeFieldContainer[InputShape]
    weights: _containers.RepeatedScalarFieldContainer[str]
    sample: str
    exposed: bool
    calibration: str
    ranges: _containers.RepeatedCompositeFieldContainer[SizeRange]
    usual: _containers.RepeatedCompositeFieldContainer[Usual]
    def __init__(self, blob: _Optional[str] = ..., shapes: _Optional[_Iterable[_Union[InputShape, _Mapping]]] = ..., weights: _Optional[_Iterable[str]] = ..., sample: _Optional[str] = ..., exposed: _Optional[bool] = ..., calibration: _Optional[str] = ..., ranges: _Optional[_Iterable[_Union[SizeRange, _Mapping]]] = ..., usual: _Optional[_Iterable[_Union[Usual, _Mapping]]] = ...) -> None: ...

class Narrowing(_message.Message):
    __slots__ = ("int8", "bfloat16")
    INT8_FIELD_NUMBER: _ClassVar[int]
    BFLOAT16_FIELD_NUMBER: _ClassVar[int]
    int8: _containers.RepeatedScalarFieldContainer[str]
    bfloat16: _containers.RepeatedScalarFieldContainer[str]
    def __init__(self, int8: _Optional[_Iterable[str]] = ..., bfloat16: _Optional[_Iterable[str]] = ...) -> None: ...

class Offer(_message.Message):
    __slots__ = ("precision", "narrowing", "error_of_all", "widened", "bound_for_all")
    PRECISION_FIELD_NUMBER: _ClassVar[int]
    NARROWING_FIELD_NUMBER: _ClassVar[int]
    ERROR_OF_ALL_FIELD_NUMBER: _ClassVar[int]
    WIDENED_FIELD_NUMBER: _ClassVar[int]
    BOUND_FOR_ALL_FIELD_NUMBER: _ClassVar[int]
    precision: Precision
    narrowing: Narrowing
    error_of_all: float
    widened: _containers.RepeatedScalarFieldContainer[str]
    bound_for_all: float
    def __init__(self, precision: _Optional[_Union[Precision, str]] = ..., narrowing: _Optional[_Union[Narrowing, _Mapping]] = ..., error_of_all: _Optional[float] = ..., widened: _Optional[_Iterable[str]] = ..., bound_for_all: _Optional[float] = ...) -> None: ...

class Layer(_message.Message):
    __slots__ = ("task", "precision", "calls", "flops")
    TASK_FIELD_NUMBER: _ClassVar[int]
    PRECISION_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    FLOPS_FIELD_NUMBER: _ClassVar[int]
    task: str
    precision: Precision
    calls: int
    flops: int
    def __init__(self, task: _Optional[str] = ..., precision: _Optional[_Union[Precision, str]] = ..., calls: _Optional[int] = ..., flops: _Optional[int] = ...) -> None: ...

class Accuracy(_message.Message):
    __slots__ = ("relative_error", "samples", "top1_agreement", "generated", "within_tolerance")
    RELATIVE_ERROR_FIELD_NUMBER: _ClassVar[int]
    SAMPLES_FIELD_NUMBER: _ClassVar[int]
    TOP1_AGREEMENT_FIELD_NUMBER: _ClassVar[int]
    GENERATED_FIELD_NUMBER: _ClassVar[int]
    WITHIN_TOLERANCE_FIELD_NUMBER: _ClassVar[int]
    relative_error: float
    samples: int
    top1_agreement: float
    generated: bool
    within_tolerance: bool
    def __init__(self, relative_error: _Optional[float] = ..., samples: _Optional[int] = ..., top1_agreement: _Optional[float] = ..., generated: _Optional[bool] = ..., within_tolerance: _Optional[bool] = ...) -> None: ...

class Options(_message.Message):
    __slots__ = ("target", "space", "reduced_precision", "precision", "max_error")
    TARGET_FIELD_NUMBER: _ClassVar[int]
    SPACE_FIELD_NUMBER: _ClassVar[int]
    REDUCED_PRECISION_FIELD_NUMBER: _ClassVar[int]
    PRECISION_FIELD_NUMBER: _ClassVar[int]
    MAX_ERROR_FIELD_NUMBER: _ClassVar[int]
    target: str
    space: SpaceKind
    reduced_precision: bool
    precision: Precision
    max_error: float
    def __init__(self, target: _Optional[str] = ..., space: _Optional[_Union[SpaceKind, str]] = ..., reduced_precision: _Optional[bool] = ..., precision: _Optional[_Union[Precision, str]] = ..., max_error: _Optional[float] = ...) -> None: ...

class Analysis(_message.Message):
    __slots__ = ("tasks", "weight_bytes", "plain_operators", "offers", "ranged", "precision")
    TASKS_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_BYTES_FIELD_NUMBER: _ClassVar[int]
    PLAIN_OPERATORS_FIELD_NUMBER: _ClassVar[int]
    OFFERS_FIELD_NUMBER: _ClassVar[int]
    RANGED_FIELD_NUMBER: _ClassVar[int]
    PRECISION_FIELD_NUMBER: _ClassVar[int]
    tasks: _containers.RepeatedCompositeFieldContainer[Task]
    weight_bytes: int
    plain_operators: _containers.RepeatedScalarFieldContainer[str]
    offers: _containers.RepeatedCompositeFieldContainer[Offer]
    ranged: bool
    precision: Precision
    def __init__(self, tasks: _Optional[_Iterable[_Union[Task, _Mapping]]] = ..., weight_bytes: _Optional[int] = ..., plain_operators: _Optional[_Iterable[str]] = ..., offers: _Optional[_Iterable[_Union[Offer, _Mapping]]] = ..., ranged: _Optional[bool] = ..., precision: _Optional[_Union[Precision, str]] = ...) -> None: ...

class Selection(_message.Message):
    __slots__ = ("candidates",)
    CANDIDATES_FIELD_NUMBER: _ClassVar[int]
    candidates: _containers.RepeatedCompositeFieldContainer[Candidate]
    def __init__(self, candidates: _Optional[_Iterable[_Union[Candidate, _Mapping]]] = ...) -> None: ...

class Part(_message.Message):
    __slots__ = ("name", "tuned", "nodes", "why", "share")
    NAME_FIELD_NUMBER: _ClassVar[int]
    TUNED_FIELD_NUMBER: _ClassVar[int]
    NODES_FIELD_NUMBER: _ClassVar[int]
    WHY_FIELD_NUMBER: _ClassVar[int]
    SHARE_FIELD_NUMBER: _ClassVar[int]
    name: str
    tuned: bool
    nodes: int
    why: str
    share: float
    def __init__(self, name: _Optional[str] = ..., tuned: _Optional[bool] = ..., nodes: _Optional[int] = ..., why: _Optional[str] = ..., share: _Optional[float] = ...) -> None: ...

class SizeTiming(_message.Message):
    __slots__ = ("sizes", "weight", "latency_ms", "reference_ms")
    class SizesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    SIZES_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_FIELD_NUMBER: _ClassVar[int]
    LATENCY_MS_FIELD_NUMBER: _ClassVar[int]
    REFERENCE_MS_FIELD_NUMBER: _ClassVar[int]
    sizes: _containers.ScalarMap[str, int]
    weight: float
    latency_ms: float
    reference_ms: float
    def __init__(self, sizes: _Optional[_Mapping[str, int]] = ..., weight: _Optional[float] = ..., latency_ms: _Optional[float] = ..., reference_ms: _Optional[float] = ...) -> None: ...

class Evaluation(_message.Message):
    __slots__ = ("problem", "chosen", "latency_ms", "spread_ms", "max_error", "reference_ms", "files", "wrong", "energy_mj", "energy_source", "unchecked", "checked_against", "turn_speedups", "parts", "by_region", "left_out", "attainable", "layers", "accuracy", "by_size", "checked_sizes", "ratio", "changes", "versions", "reference_note")
    class FilesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: str
        def __init__(self, key: _Optional[str] = ..., value: _Optional[str] = ...) -> None: ...
    class ChangesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    PROBLEM_FIELD_NUMBER: _ClassVar[int]
    CHOSEN_FIELD_NUMBER: _ClassVar[int]
    LATENCY_MS_FIELD_NUMBER: _ClassVar[int]
    SPREAD_MS_FIELD_NUMBER: _ClassVar[int]
    MAX_ERROR_FIELD_NUMBER: _ClassVar[int]
    REFERENCE_MS_FIELD_NUMBER: _ClassVar[int]
    FILES_FIELD_NUMBER: _ClassVar[int]
    WRONG_FIELD_NUMBER: _ClassVar[int]
    ENERGY_MJ_FIELD_NUMBER: _ClassVar[int]
    ENERGY_SOURCE_FIELD_NUMBER: _ClassVar[int]
    UNCHECKED_FIELD_NUMBER: _ClassVar[int]
    CHECKED_AGAINST_FIELD_NUMBER: _ClassVar[int]
    TURN_SPEEDUPS_FIELD_NUMBER: _ClassVar[int]
    PARTS_FIELD_NUMBER: _ClassVar[int]
    BY_REGION_FIELD_NUMBER: _ClassVar[int]
    LEFT_OUT_FIELD_NUMBER: _ClassVar[int]
    ATTAINABLE_FIELD_NUMBER: _ClassVar[int]
    LAYERS_FIELD_NUMBER: _ClassVar[int]
    ACCURACY_FIELD_NUMBER: _ClassVar[int]
    BY_SIZE_FIELD_NUMBER: _ClassVar[int]
    CHECKED_SIZES_FIELD_NUMBER: _ClassVar[int]
    RATIO_FIELD_NUMBER: _ClassVar[int]
    CHANGES_FIELD_NUMBER: _ClassVar[int]
    VERSIONS_FIELD_NUMBER: _ClassVar[int]
    REFERENCE_NOTE_FIELD_NUMBER: _ClassVar[int]
    problem: str
    chosen: int
    latency_ms: float
    spread_ms: float
    max_error: float
    reference_ms: float
    files: _containers.ScalarMap[str, str]
    wrong: bool
    energy_mj: float
    energy_source: EnergySource
    unchecked: bool
    checked_against: str
    turn_speedups: _containers.RepeatedScalarFieldContainer[float]
    parts: _containers.RepeatedCompositeFieldContainer[Part]
    by_region: bool
    left_out: LeftOut
    attainable: float
    layers: _containers.RepeatedCompositeFieldContainer[Layer]
    accuracy: Accuracy
    by_size: _containers.RepeatedCompositeFieldContainer[SizeTiming]
    checked_sizes: _containers.RepeatedScalarFieldContainer[str]
    ratio: float
    changes: _containers.ScalarMap[str, float]
    versions: VersionsKept
    reference_note: str
    def __init__(self, problem: _Optional[str] = ..., chosen: _Optional[int] = ..., latency_ms: _Optional[float] = ..., spread_ms: _Optional[float] = ..., max_error: _Optional[float] = ..., reference_ms: _Optional[float] = ..., files: _Optional[_Mapping[str, str]] = ..., wrong: _Optional[bool] = ..., energy_mj: _Optional[float] = ..., energy_source: _Optional[_Union[EnergySource, str]] = ..., unchecked: _Optional[bool] = ..., checked_against: _Optional[str] = ..., turn_speedups: _Optional[_Iterable[float]] = ..., parts: _Optional[_Iterable[_Union[Part, _Mapping]]] = ..., by_region: _Optional[bool] = ..., left_out: _Optional[_Union[LeftOut, _Mapping]] = ..., attainable: _Optional[float] = ..., layers: _Optional[_Iterable[_Union[Layer, _Mapping]]] = ..., accuracy: _Optional[_Union[Accuracy, _Mapping]] = ..., by_size: _Optional[_Iterable[_Union[SizeTiming, _Mapping]]] = ..., checked_sizes: _Optional[_Iterable[str]] = ..., ratio: _Optional[float] = ..., changes: _Optional[_Mapping[str, float]] = ..., versions: _Optional[_Union[VersionsKept, _Mapping]] = ..., reference_note: _Optional[str] = ...) -> None: ...

class VersionOffer(_message.Message):
    __slots__ = ("most", "candidates")
    MOST_FIELD_NUMBER: _ClassVar[int]
    CANDIDATES_FIELD_NUMBER: _ClassVar[int]
    most: int
    candidates: _containers.RepeatedCompositeFieldContainer[Candidate]
    def __init__(self, most: _Optional[int] = ..., candidates: _Optional[_Iterable[_Union[Candidate, _Mapping]]] = ...) -> None: ...

class VersionsKept(_message.Message):
    __slots__ = ("kernels", "with_versions", "timed", "kept", "wrong", "greatest_gain")
    KERNELS_FIELD_NUMBER: _ClassVar[int]
    WITH_VERSIONS_FIELD_NUMBER: _ClassVar[int]
    TIMED_FIELD_NUMBER: _ClassVar[int]
    KEPT_FIELD_NUMBER: _ClassVar[int]
    WRONG_FIELD_NUMBER: _ClassVar[int]
    GREATEST_GAIN_FIELD_NUMBER: _ClassVar[int]
    kernels: int
    with_versions: int
    timed: int
    kept: int
    wrong: int
    greatest_gain: float
    def __init__(self, kernels: _Optional[int] = ..., with_versions: _Optional[int] = ..., timed: _Optional[int] = ..., kept: _Optional[int] = ..., wrong: _Optional[int] = ..., greatest_gain: _Optional[float] = ...) -> None: ...

class Roofline(_message.Message):
    __slots__ = ("gflops", "weight_gb_per_s", "cache_gb_per_s", "narrow_gflops")
    class NarrowGflopsEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: float
        def __init__(self, key: _Optional[str] = ..., value: _Optional[float] = ...) -> None: ...
    GFLOPS_FIELD_NUMBER: _ClassVar[int]
    WEIGHT_GB_PER_S_FIELD_NUMBER: _ClassVar[int]
    CACHE_GB_PER_S_FIELD_NUMBER: _ClassVar[int]
    NARROW_GFLOPS_FIELD_NUMBER: _ClassVar[int]
    gflops: float
    weight_gb_per_s: float
    cache_gb_per_s: float
    narrow_gflops: _containers.ScalarMap[str, float]
    def __init__(self, gflops: _Optional[float] = ..., weight_gb_per_s: _Optional[float] = ..., cache_gb_per_s: _Optional[float] = ..., narrow_gflops: _Optional[_Mapping[str, float]] = ...) -> None: ...

class KernelTime(_message.Message):
    __slots__ = ("name", "candidate", "calls", "total_us", "of_roofline", "bound")
    NAME_FIELD_NUMBER: _ClassVar[int]
    CANDIDATE_FIELD_NUMBER: _ClassVar[int]
    CALLS_FIELD_NUMBER: _ClassVar[int]
    TOTAL_US_FIELD_NUMBER: _ClassVar[int]
    OF_ROOFLINE_FIELD_NUMBER: _ClassVar[int]
    BOUND_FIELD_NUMBER: _ClassVar[int]
    name: str
    candidate: str
    calls: int
    total_us: float
    of_roofline: float
    bound: str
    def __init__(self, name: _Optional[str] = ..., candidate: _Optional[str] = ..., calls: _Optional[int] = ..., total_us: _Optional[float] = ..., of_roofline: _Optional[float] = ..., bound: _Optional[str] = ...) -> None: ...

class Performance(_message.Message):
    __slots__ = ("agent", "device_class", "latency_ms", "p99_ms", "per_second", "energy_mj", "energy_source", "energy_note", "kernels", "roofline", "sizes")
    class SizesEntry(_message.Message):
        __slots__ = ("key", "value")
        KEY_FIELD_NUMBER: _ClassVar[int]
        VALUE_FIELD_NUMBER: _ClassVar[int]
        key: str
        value: int
        def __init__(self, key: _Optional[str] = ..., value: _Optional[int] = ...) -> None: ...
    AGENT_FIELD_NUMBER: _ClassVar[int]
    DEVICE_CLASS_FIELD_NUMBER: _ClassVar[int]
    LATENCY_MS_FIELD_NUMBER: _ClassVar[int]
    P99_MS_FIELD_NUMBER: _ClassVar[int]
    PER_SECOND_FIELD_NUMBER: _ClassVar[int]
    ENERGY_MJ_FIELD_NUMBER: _ClassVar[int]
    ENERGY_SOURCE_FIELD_NUMBER: _ClassVar[int]
    ENERGY_NOTE_FIELD_NUMBER: _ClassVar[int]
    KERNELS_FIELD_NUMBER: _ClassVar[int]
    ROOFLINE_FIELD_NUMBER: _ClassVar[int]
    SIZES_FIELD_NUMBER: _ClassVar[int]
    agent: str
    device_class: str
    latency_ms: float
    p99_ms: float
    per_second: float
    energy_mj: float
    energy_source: EnergySource
    energy_note: str
    kernels: _containers.RepeatedCompositeFieldContainer[KernelTime]
    roofline: Roofline
    sizes: _containers.ScalarMap[str, int]
    def __init__(self, agent: _Optional[str] = ..., device_class: _Optional[str] = ..., latency_ms: _Optional[float] = ..., p99_ms: _Optional[float] = ..., per_second: _Optional[float] = ..., energy_mj: _Optional[float] = ..., energy_source: _Optional[_Union[EnergySource, str]] = ..., energy_note: _Optional[str] = ..., kernels: _Optional[_Iterable[_Union[KernelTime, _Mapping]]] = ..., roofline: _Optional[_Union[Roofline, _Mapping]] = ..., sizes: _Optional[_Mapping[str, int]] = ...) -> None: ...

class Budget(_message.Message):
    __slots__ = ("time_s", "trials", "goal_ms", "energy_j", "money", "inferences", "deadline_s", "currency")
    TIME_S_FIELD_NUMBER: _ClassVar[int]
    TRIALS_FIELD_NUMBER: _ClassVar[int]
    GOAL_MS_FIELD_NUMBER: _ClassVar[int]
    ENERGY_J_FIELD_NUMBER: _ClassVar[int]
    MONEY_FIELD_NUMBER: _ClassVar[int]
    INFERENCES_FIELD_NUMBER: _ClassVar[int]
    DEADLINE_S_FIELD_NUMBER: _ClassVar[int]
    CURRENCY_FIELD_NUMBER: _ClassVar[int]
    time_s: float
    trials: int
    goal_ms: float
    energy_j: float
    money: float
    inferences: int
    deadline_s: float
    currency: str
    def __init__(self, time_s: _Optional[float] = ..., trials: _Optional[int] = ..., goal_ms: _Optional[float] = ..., energy_j: _Optional[float] = ..., money: _Optional[float] = ..., inferences: _Optional[int] = ..., deadline_s: _Optional[float] = ..., currency: _Optional[str] = ...) -> None: ...

class Payer(_message.Message):
    __slots__ = ("site", "job", "owner", "team", "command")
    SITE_FIELD_NUMBER: _ClassVar[int]
    JOB_FIELD_NUMBER: _ClassVar[int]
    OWNER_FIELD_NUMBER: _ClassVar[int]
    TEAM_FIELD_NUMBER: _ClassVar[int]
    COMMAND_FIELD_NUMBER: _ClassVar[int]
    site: str
    job: str
    owner: str
    team: str
    command: str
    def __init__(self, site: _Optional[str] = ..., job: _Optional[str] = ..., owner: _Optional[str] = ..., team: _Optional[str] = ..., command: _Optional[str] = ...) -> None: ...

class Charge(_message.Message):
    __slots__ = ("payer", "cost")
    PAYER_FIELD_NUMBER: _ClassVar[int]
    COST_FIELD_NUMBER: _ClassVar[int]
    payer: Payer
    cost: Cost
    def __init__(self, payer: _Optional[_Union[Payer, _Mapping]] = ..., cost: _Optional[_Union[Cost, _Mapping]] = ...) -> None: ...
