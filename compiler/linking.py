"""Joins a lowered model and one candidate for each workload into a tuned model."""

import functools
import itertools
import shutil
import tempfile
import zlib
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

import msgspec
import numpy as np
import onnx
import tvm

from trimfleet.compiler import kernel_versions
from trimfleet.compiler.build import HOST_OBJECT, member_of, packings_of, resolve, symbol_of
from trimfleet.compiler.check.samples import Origin, small_inputs
from trimfleet.compiler.gpu import packaging as gpu_packaging
from trimfleet.compiler.graph import weights as external
from trimfleet.compiler.kernel.base import Packing
from trimfleet.compiler.lowered import INTERFACE, Entry, Lowered, Slot, read_constant
from trimfleet.compiler.partition import drop_in
from trimfleet.compiler.partition.source_graph import SourceGraph
from trimfleet.compiler.plan import packaging
from trimfleet.compiler.spaces import task_name
from trimfleet.compiler.target import Target
from trimfleet.compiler.toolchain import RUNTIME_SOURCE, link, link_native
from trimfleet.compiler.workload import Attention, Conv, Matmul, Workload
from trimfleet.core import manifest
from trimfleet.core.manifest import WHOLE
from trimfleet.core.precision import Layer, Precision
from trimfleet.core.ranges import Usual
from trimfleet.core.space import Candidate
from trimfleet.core.system.files import digest_of, key_of
from trimfleet.core.system.host import INSTRUCTION_SETS
from trimfleet.core.system.seals import read_sealed_into, write_sealed
from trimfleet.runtime import native
from trimfleet.runtime.cuda import gpu_device, takes_workspace
from trimfleet.runtime.model import Model
from trimfleet.runtime.tensors import Array, aligned, aligned_bytes, aligned_size
from trimfleet.runtime.vm import CpuModel, GpuModel, open_for_tvm

Chosen = Mapping[str, Candidate]
"""A candidate for each workload, by its digest."""


@dataclass(frozen=True)
class _Packed:
    """A constant, as the chosen kernel takes it. Equal ones are stored once."""

    digest: str
    packing: Packing | None
    unpacked_bytes: int

    @property
    def size(self) -> int:
        if self.packing is None:
            return self.unpacked_bytes
        return self.packing.size * np.dtype(self.packing.dtype).itemsize

    @property
    def is_cached(self) -> bool:
        """Plain `Packing` only moves values, which is faster than verifying a cached copy."""
        return self.packing is not None and type(self.packing) is not Packing


def _offsets(weights: Iterable[_Packed]) -> tuple[dict[_Packed, int], int]:
    """Where each distinct weight begins, in the order of first use, and the size of them all."""
    distinct = list(dict.fromkeys(weights))
    *starts, end = itertools.accumulate((aligned_size(each.size) for each in distinct), initial=0)
    return dict(zip(distinct, starts, strict=True)), end


def _bytes_of(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


@dataclass(frozen=True)
class Linker:
    """Links a lowered model and a candidate for each workload into a tuned model.

    `folder` is the lowered model's, and `source` the user's file, whose name is its digest.
    `prepared` caches the weights that take arithmetic to pack, between links.

    `kept` names the entries that model.onnx calls. By default those are all the regions, or the
    whole entry if there is no partition. The library has no region that nothing would call.

    `together` lists selections that are to be loaded side by side, and are then the only ones that
    it links. They share one block with the weights of them all, so what they pack alike is packed
    and held once. A model to deliver is linked without, so that it has only its own weights.

    `versions` are more kernels for the whole plan's workloads, and `profiles` the manifest's record
    of them.
    """

    lowered: Lowered
    folder: Path
    prepared: Path
    target: Target
    device_class: str
    source: Path
    checked: bool = True
    kept: tuple[str, ...] | None = None
    together: tuple[Chosen, ...] = ()
    versions: tuple[kernel_versions.OtherKernel, ...] = ()
    profiles: Mapping[str, manifest.Versions] = field(default_factory=dict)

    @functools.cached_property
    def graph(self) -> SourceGraph:
        return SourceGraph(self.source, self.folder, self.lowered.inputs, self.lowered.ranges)

    @property
    def entries(self) -> list[Entry]:
        """Those that the library has."""
        lowered = self.lowered
        if self.kept is None or (lowered.whole and not lowered.plan):
            return list(lowered.entries)
        return [each for each in lowered.entries if each.name in (WHOLE, *self.kept)]

    def suits(self, kept: tuple[str, ...]) -> bool:
        """Whether keeping these entries takes the same library."""
        return replace(self, kept=kept).entries == self.entries

    def _weights(self, chosen: Chosen) -> dict[str, list[_Packed]]:
        """For each entry, one for each slot."""
        packings = {
            digest: packings_of(workload, chosen[digest], self.target)
            for digest, workload in self.lowered.workloads.items()
        }

        def packed(slot: Slot) -> _Packed:
            return _Packed(slot.digest, packings.get(slot.workload, {}).get(slot.arg), slot.size)

        return {entry.name: list(map(packed, entry.slots)) for entry in self.entries}

    def _layout(self, chosen: Chosen) -> tuple[dict[_Packed, int], int]:
        """The `_offsets` in the block of weights that this selection runs on."""
        entries = (self._weights(each).values() for each in self.together or [chosen])
        return _offsets(weight for slots in itertools.chain(*entries) for weight in slots)

    def _packed(self, weight: _Packed) -> Array:
        array = read_constant(self.folder, weight.digest)
        return weight.packing.apply(array.reshape(-1)) if weight.packing else array

    def _fill(self, place: Array, weight: _Packed) -> None:
        """Puts the weight into `place`, which is an array of as many bytes."""
        path = self.prepared / key_of(weight.digest, weight.packing)
        if weight.is_cached and read_sealed_into(path, place.data):
            return
        place[:] = _bytes_of(self._packed(weight))
        if weight.is_cached:
            write_sealed(path, place.data)

    def _array(self, weight: _Packed) -> Array:
        if not (weight.packing and weight.is_cached):
            return self._packed(weight)
        self._fill(place := aligned_bytes(weight.size), weight)
        return place.view(weight.packing.dtype)

    def _gpu_arrays(self, chosen: Chosen) -> list[Array]:
        return list(map(self._array, self._weights(chosen)[WHOLE]))

    def _cpu_flags(self, chosen: Chosen) -> list[str]:
        """Its level's, and the extensions that the chosen kernels and their versions use."""
        workloads = self.lowered.workloads
        candidates = [*(chosen[d] for d in workloads), *(each.candidate for each in self.versions)]
        sketches = (resolve(workloads[each.workload], each, self.target)[0] for each in candidates)
        flags = INSTRUCTION_SETS[self.target.isa].flags
        return sorted(flags.union(*(sketch.flags for sketch in sketches)))

    def _precision(self, workload: Workload, chosen: Chosen) -> Precision:
        return resolve(workload, chosen[workload.digest], self.target)[0].precision_for(workload)

    def layers(self, chosen: Chosen, names: Container[str]) -> tuple[Layer, ...]:
        """The products that these entries call. Versions of one kernel count once in each type."""
        entries = (entry for entry in self.entries if entry.name in names)
        calls = Counter(call.digest for entry in entries for call in entry.calls)
        layers: dict[object, Layer] = {}
        scales = self.lowered.scales
        for number, (digest, workload) in enumerate(self.lowered.workloads.items(), 1):
            if calls[digest] and isinstance(workload.core, Conv | Matmul | Attention):
                reads_bytes = workload.args[0].dtype == "uint8"
                precision = Precision.INT8 if reads_bytes else self._precision(workload, chosen)
                flops = round(calls[digest] * workload.flops * scales.get(digest, 1))
                own = Layer(task_name(number, workload), precision, calls[digest], 0)
                key = workload.digest_at_any_size, precision
                layer = layers.get(key, own)
                layers[key] = msgspec.structs.replace(layer, flops=layer.flops + flops)
        return tuple(layers.values())

    def _live(self, workload: Workload) -> dict[str, object]:
        """What a profile needs to count a live kernel's work at other sizes than the timed ones.

        Each entry numbers its symbols anew, so they have names only if all its callers agree.
        """
        if not workload.sizes:
            return {}
        callers = (each for each in self.entries if workload in each.calls)
        names = {each.live.names for each in callers if each.live}
        symbols = list(names.pop()) if len(names) == 1 else []
        return {"live": {"symbols": symbols, "workload": msgspec.json.encode(workload).decode()}}

    def _manifest(self, chosen: Chosen, out: Path, sha256: dict[str, str]) -> manifest.Manifest:
        isa, gpu = INSTRUCTION_SETS[self.target.isa], self.target.gpu
        library = out / manifest.LIBRARY
        graph = self.lowered.cuda_graph and not takes_workspace(library.read_bytes())
        sizes = Origin.read(self.folder).sizes
        native_version = manifest.RANGED_VERSION if self.lowered.ranges else manifest.NATIVE_VERSION
        whole = manifest.PLAN if self.lowered.plan else manifest.VIRTUAL_MACHINE
        return manifest.Manifest(
            inputs=self.lowered.inputs,
            outputs=self.lowered.outputs,
            threads=self.target.threads,
            machine=isa.machine,
            cpu_flags=self._cpu_flags(chosen),
            device_class=self.device_class,
            tvm_version=tvm.__version__,
            source_sha256=self.source.name,
            sha256=sha256,
            kernels=[
                {
                    "symbol": symbol_of(workload),
                    "task": task_name(number, workload),
                    "candidate": chosen[digest].key,
                    "precision": self._precision(workload, chosen),
                    "flops": workload.flops,
                    "weight_bytes": workload.weight_bytes,
                    "activation_bytes": workload.moved_bytes - workload.weight_bytes,
                    **self._live(workload),
                }
                for number, (digest, workload) in enumerate(self.lowered.workloads.items(), 1)
            ],
            gpu=gpu.arch if gpu else "",
            cuda_graph=graph,
            checked=self.checked,
            version=manifest.VM_VERSION if gpu else native_version,
            whole=whole if self.lowered.whole else "",
            ranges=self.lowered.ranges,
            usual=tuple(Usual(each.sizes, each.weight) for each in sizes if each.weight),
            versions=dict(self.profiles),
        )

    def _domain(self, chosen: Chosen) -> str:
        """Of the model's custom operators. No other model's library has the same."""
        candidates = [chosen[digest].key for digest in self.lowered.workloads]
        return f"trimfleet.{key_of(self.source.name, self.entries, candidates, self.target)[:16]}"

    def _gpu_objects(self, kernels: list[Path], scratch: Path) -> list[Path]:
        objects = [scratch / f"{number}.o" for number in range(len(kernels))]
        for path, kernel in zip(objects, kernels, strict=True):
            path.write_bytes(member_of(kernel, HOST_OBJECT))
        trees = (member_of(kernel, gpu_packaging.TREE) for kernel in kernels)
        tree = gpu_packaging.joined((self.folder / gpu_packaging.TREE).read_bytes(), trees)
        return [*objects, gpu_packaging.as_source(tree, scratch)]

    def _plans(self, chosen: Chosen) -> dict[str, str]:
        """Each as C."""
        weights, plans = self._weights(chosen), {}
        offsets, size = self._layout(chosen)
        threads, cpu_flags = self.target.threads, self._cpu_flags(chosen)
        for entry in self.entries:
            if entry.plan:
                places = [offsets[weight] for weight in weights[entry.name]]
                plans[entry.name] = packaging.plan_source(
                    entry.name,
                    entry.plan,
                    (entry.inputs, entry.outputs),
                    places,
                    size,
                    threads,
                    cpu_flags,
                    entry.live,
                )
        return plans

    def link(self, chosen: Chosen, kernels: list[Path], out: Path) -> None:
        """Writes only the library into `out`. `kernels` are the built candidates."""
        library, program = out / manifest.LIBRARY, sorted(self.folder.glob("*.o"))
        with tempfile.TemporaryDirectory() as scratch:
            if self.target.gpu:
                link([*program, *self._gpu_objects(kernels, Path(scratch))], library)
            else:
                source = Path(scratch, "model.c")
                plans, domain = self._plans(chosen), self._domain(chosen)
                ranged = bool(self.lowered.ranges)
                source.write_text(packaging.library_source(plans, domain, ranged=ranged))
                versions = kernel_versions.files_to_link(
                    self.lowered, chosen, self.versions, self.target, Path(scratch)
                )
                link_native([*program, *kernels, source, *versions], library)

    def _block(self, chosen: Chosen) -> Array:
        offsets, size = self._layout(chosen)
        block = aligned_bytes(size)
        for weight, at in offsets.items():
            self._fill(block[at : at + weight.size], weight)
        return block

    @functools.cached_property
    def _shared_block(self) -> Array:
        return self._block(self.together[0])

    def weights_of(self, chosen: Chosen, entry: Entry) -> list[Array]:
        """The bytes of each of its plan's weights, as the chosen kernels take them."""
        arrays = aligned(list(map(self._array, self._weights(chosen)[entry.name])))
        return list(map(_bytes_of, arrays))

    def load_entries(self, chosen: Chosen, out: Path) -> dict[str, Model]:
        """Each as a model, from the library that `link` wrote and the weights in the cache."""
        described, path = self._manifest(chosen, out, {}), out / manifest.LIBRARY
        if self.target.gpu:
            device, module = gpu_device(), tvm.runtime.load_module(str(path))
            return {WHOLE: GpuModel(described, module, self._gpu_arrays(chosen), device)}
        library = native.open_library(path.read_bytes(), path)
        block = self._shared_block if self.together else self._block(chosen)

        def model(entry: Entry) -> Model:
            own = replace(described, inputs=entry.inputs, outputs=entry.outputs)
            if entry.plan:
                return native.NativeModel(own, library, block, self.target.threads, entry.name)
            return CpuModel(own, open_for_tvm(path, digest_of(path)), [block], self.target.threads)

        return {entry.name: model(entry) for entry in self.entries}

    def load(self, chosen: Chosen, out: Path) -> Model:
        """The whole entry."""
        return self.load_entries(chosen, out)[WHOLE]

    def alone(self, chosen: Chosen, entry: Entry) -> onnx.ModelProto:
        """A model of just this entry's operator, for the folder that `complete` wrote."""
        model = drop_in.bare_interface(*entry.declared)
        drop_in.add_only_node(model, entry.name)
        drop_in.bind(model, self._domain(chosen), self._layout(chosen)[1])
        return model

    def _calling(self, kept: Sequence[str]) -> onnx.ModelProto:
        """The source, with a node for each of these entries in the place of its own nodes."""
        if WHOLE in kept and self.lowered.whole:
            model = onnx.load_model_from_string((self.folder / INTERFACE).read_bytes())
            drop_in.fix_outputs(model, self.lowered.whole.declared[1])
            drop_in.add_only_node(model, WHOLE)
            return model
        if self.lowered.narrowed and not kept:  # Narrowing then has an error, and no gain.
            return onnx.load_model_from_string(self.source.read_bytes())
        if not (kept and self.lowered.partition):
            return self.graph.as_written()
        regions = [region for region in self.lowered.regions if region.name in kept]
        model = self.graph.around(regions, self.lowered.partition.sizes)
        drop_in.restore(model, self.graph.graph.model, (p for r in regions for p in r.declared[1]))
        return model

    def _write_native(self, chosen: Chosen, out: Path, kept: Sequence[str]) -> None:
        """The weights that a large model's ONNX nodes keep outside it follow the kernels' own."""
        model, (offsets, size) = self._calling(kept), self._layout(chosen)
        arrays, end = [], size
        for tensor in external.external(model):
            arrays.append(external.bytes_of(tensor, self.source.parent))
            drop_in.refer_to_weights(tensor, end, arrays[-1].nbytes)
            end += aligned_size(arrays[-1].nbytes)
        path = out / manifest.WEIGHTS
        packaging.write_weights(path, itertools.chain(map(self._array, offsets), arrays), end)
        packaging.append_checksums(out / manifest.LIBRARY, path)
        shutil.copyfile(RUNTIME_SOURCE / manifest.HEADER, out / manifest.HEADER)
        stored = np.memmap(path, mode="r")[manifest.WEIGHTS_OFFSET :][:size]
        drop_in.bind(model, self._domain(chosen), size, zlib.crc32(stored.data))
        (out / manifest.DROP_IN).write_bytes(model.SerializeToString())

    def complete(self, chosen: Chosen, out: Path, kept: Sequence[str] | None = None) -> None:
        """Adds the rest of a tuned model to the library that `link` wrote.

        `kept` may name other entries of that library than the linker's own does.
        """
        lowered, names = self.lowered, [manifest.LIBRARY, manifest.WEIGHTS]
        if kept is None:
            every = [each.name for each in (lowered.regions if lowered.partition else self.entries)]
            kept = every if self.kept is None else self.kept
        if self.target.gpu:
            np.savez(out / manifest.WEIGHTS, *self._gpu_arrays(chosen))
        else:
            self._write_native(chosen, out, kept)
            names.append(manifest.DROP_IN)
        described = self._manifest(chosen, out, {name: digest_of(out / name) for name in names})
        if lowered.partition and lowered.for_onnx_runtime and WHOLE not in kept:
            # Where ONNX Runtime's optimiser changes the answer, a whole entry has the checked one.
            described = replace(
                described, partitioned=lowered.partition.steady or not lowered.whole
            )
        if lowered.partition or lowered.ranges:
            described = replace(described, small_inputs=small_inputs(self.folder, lowered.inputs))
        (out / manifest.MANIFEST).write_text(described.dumps(), "utf-8")
