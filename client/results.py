"""What the client's calls return, and its parts, beside the types in `trimfleet.client`."""

from trimfleet.core.audit import AuditEntry
from trimfleet.core.cost import Component, Cost, Energy, EnergySource, Phase, Usage
from trimfleet.core.device import Cpu, Device, Gpu
from trimfleet.core.fleet import (
    AgentStatus,
    Description,
    DeviceState,
    DeviceStatus,
    PoolStatus,
    Versions,
)
from trimfleet.core.forecast import Bottleneck, Forecast, Mix, Plan, Range, Shortfall
from trimfleet.core.history import Code, Explanation, JobTrial, UsageTotal
from trimfleet.core.job import (
    Event,
    Failure,
    Filtering,
    Narrowed,
    Progress,
    Result,
    Selector,
    StopReason,
)
from trimfleet.core.knowledge import FilterQuality, FilterVersion, Imported
from trimfleet.core.load import Control, Served
from trimfleet.core.model import (
    Evaluation,
    InputShape,
    KernelTime,
    LeftOut,
    Part,
    Performance,
    Roofline,
    SizeTiming,
    Source,
)
from trimfleet.core.precision import Accuracy, Layer, Narrowing, Offer
from trimfleet.core.quota import Allowance, Quota
from trimfleet.core.ranges import Axis, Usual
from trimfleet.core.ranges import Range as SizeRange
from trimfleet.core.ranking import Form, Place, Stage
from trimfleet.core.serving import (
    Arrangement,
    Colocated,
    ColocateSpec,
    Placed,
    Point,
    Run,
    ServedModel,
    Share,
    Throttled,
    ThrottleSpec,
    Variant,
)
from trimfleet.core.space import Candidate, SketchFailure
from trimfleet.core.trial import Conditions, Measurement, Outcome, Purpose, Trial
from trimfleet.core.tune_spec import TuneSpec
from trimfleet.core.versions import VersionsKept

__all__ = [
    "Accuracy",
    "AgentStatus",
    "Allowance",
    "Arrangement",
    "AuditEntry",
    "Axis",
    "Bottleneck",
    "Candidate",
    "Code",
    "ColocateSpec",
    "Colocated",
    "Component",
    "Conditions",
    "Control",
    "Cost",
    "Cpu",
    "Description",
    "Device",
    "DeviceState",
    "DeviceStatus",
    "Energy",
    "EnergySource",
    "Evaluation",
    "Event",
    "Explanation",
    "Failure",
    "FilterQuality",
    "FilterVersion",
    "Filtering",
    "Forecast",
    "Form",
    "Gpu",
    "Imported",
    "InputShape",
    "JobTrial",
    "KernelTime",
    "Layer",
    "LeftOut",
    "Measurement",
    "Mix",
    "Narrowed",
    "Narrowing",
    "Offer",
    "Outcome",
    "Part",
    "Performance",
    "Phase",
    "Place",
    "Placed",
    "Plan",
    "Point",
    "PoolStatus",
    "Progress",
    "Purpose",
    "Quota",
    "Range",
    "Result",
    "Roofline",
    "Run",
    "Selector",
    "Served",
    "ServedModel",
    "Share",
    "Shortfall",
    "SizeRange",
    "SizeTiming",
    "SketchFailure",
    "Source",
    "Stage",
    "StopReason",
    "ThrottleSpec",
    "Throttled",
    "Trial",
    "TuneSpec",
    "Usage",
    "UsageTotal",
    "Usual",
    "Variant",
    "Versions",
    "VersionsKept",
]
