"""Tags: what a device offers and what a job needs, as sets of strings that compare by inclusion."""

from collections.abc import Mapping

from trimfleet.core.cost import EnergySource, Objective
from trimfleet.core.device import Device
from trimfleet.core.fleet import Description

METER_TAG = "meter"


def target_tag(target: str) -> str:
    return f"target {target}"


def asked_tags(
    labels: Mapping[str, str], objective: Objective = Objective.LATENCY, target: str = ""
) -> frozenset[str]:
    tags = {f"label {key!r}={value!r}" for key, value in labels.items()}
    tags.update([target_tag(target)] if target else [])
    return frozenset(tags if objective is Objective.LATENCY else {*tags, METER_TAG})


def class_tag(device_class: str) -> str:
    return f"class {device_class}"


def tags_of(agent: Description, device: Device) -> frozenset[str]:
    classes = map(device.device_class, range(1, device.threads + 1))
    metered = agent.energy_source is EnergySource.MEASURED
    if device.gpu:
        metered = device.id in agent.metered_gpus
    tags = {*map(class_tag, classes), *map(target_tag, device.targets)}
    if metered:
        tags.add(METER_TAG)
    return asked_tags(agent.labels) | tags
