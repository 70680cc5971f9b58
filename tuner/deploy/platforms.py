"""Where each platform keeps a vLLM server's model, flags, variables and GPUs.

A platform's function finds its servers, with the place of each argument and a way to add one. `init --from` reads
those, and `recommend --patch` changes them.
"""

import json
import os
import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

from tuner.deploy.nodes import Item, Node, Setting, documents
from tuner.deploy.server import (
    ONLY_VLLMS,
    Server,
    is_named_vllm,
    servers_in_container,
    servers_in_script,
)
from tuner.deploy.shell import Shell, quoted, substituted
from tuner.deploy.text import MAX_CHARACTERS, Edit, Text, Word, implied, unknown, with_references
from tuner.engine.container import parse_run
from tuner.engine.flags import (
    flag_json,
    flag_value,
    parse_flags,
    setting_arguments,
    typed_value,
)
from tuner.engine.secrets import API_KEY
from tuner.errors import InputError

# How the first line after the comments begins: a document, an item, JSON, a list in brackets, or a key.
_YAML = re.compile(
    r"\ufeff?(?!#!)(?:[ \t\r]*(?:#.*)?\n)*+[ \t]*"
    r"""(?:---|%YAML|- |\{\s*["{]|\[\s*(?:"[^"]*"|'[^']*'|[\w/.-]+)\s*,|["']?[\w./-]+["']? ?:\s)"""
)
_OPENING = re.compile(r"\ufeff?(?:\s*+[#;].*)*+\s*(.*)")
_ADDITIONAL = "VLLM_ADDITIONAL_ARGS"
_KSERVE_MODEL = "/mnt/models"


@dataclass(frozen=True)
class Surroundings:
    """What a file's meaning depends on beside its text."""

    environ: Mapping[str, str] = field(default_factory=dict)
    folder: str = "."
    """The file's."""
    dotenv: Mapping[str, str] = field(default_factory=dict)
    """The `.env` beside it, which only Compose reads."""
    pasted: bool = False


def find_servers(file: str, around: Surroundings) -> list[Server]:
    """The vLLM servers of a script, or of a YAML or JSON file of any platform. Nothing is run or read."""
    if len(file) > MAX_CHARACTERS:
        raise InputError("it is over 1 MiB; put the part that starts vLLM in a file of its own")
    text, opening = Text.of_file(file), found[1].strip() if (found := _OPENING.match(file)) else ""
    if re.match(r"(?:FROM|ARG) \S", opening):
        raise InputError("this is a Dockerfile; give the command that it runs, such as `vllm serve MODEL ...`")
    try:
        if opening in ("[Unit]", "[Service]"):
            return list(servers_in_script(_unit_as_script(text), Shell()))
        if not _YAML.match(file):
            return list(servers_in_script(text, Shell(around.environ, around.folder, around.pasted)))
        roots = [each for root in documents(text) for each in root["items"].items or [root]]
        servers = [server for root in roots for server in _in_document(root, _Cluster(roots), around)]
    except RecursionError:
        raise InputError("it is nested too deeply; look for an alias or a command that refers to itself") from None
    if "{{" in file and any(re.match(r"\{\{.*\.Values", word) for each in servers for word in each.args):
        raise InputError("this is a chart's template; give its values, or what `helm template` prints")
    return servers


def _unit_as_script(unit: Text) -> Text:
    """What a systemd unit runs. Its quotes are the shell's, but for `%` and `$`, which are doubled."""
    commands = {"Environment": "export ", "EnvironmentFile": "source ", "WorkingDirectory": "cd ", "ExecStart": ""}
    own, parts = unit.escaping(lambda text: doubled(text).replace("%", "%%")), list[Text]()
    for key, command in commands.items():
        for found in re.finditer(rf"^[ \t]*{key} *= *[-+!]*((?:.*\\\r?\n)*[^\r\n]+)", unit.value, re.MULTILINE):
            parts += [Text(command), own.part(*found.span(1)), Text("\n")]
    return Text.joined(parts)


def _in_document(root: Node, cluster: "_Cluster", around: Surroundings) -> Iterator[Server]:
    kind = root["kind"].value
    if root["services"].entries and not kind:
        yield from _compose(root, around)
    elif root["servingEngineSpec"]:
        yield from _production_stack(root, cluster)
    elif root["modelArtifacts"]:
        yield from _llm_d(root, cluster)
    elif kind == "LLMInferenceService":
        yield from _llm_inference_service(root, cluster)
    elif kind == "InferenceService" and root["spec"]["predictor"]["model"]:
        yield from _inference_service(root, cluster)
    elif root["command"] or root["args"].items or (root.items and root.items[0].value):
        yield from _fragment(root, cluster)
    elif not kind and (root["model"].value or any(f"--{key.replace('_', '-')}" in ONLY_VLLMS for key in root.entries)):
        yield Server(_settings(root), lambda words: root.add(as_settings(words, "-")), "vLLM's config")
    # These two hold templates for other objects.
    elif not kind.endswith(("ServingRuntime", "LLMInferenceServiceConfig")):
        yield from _ray_serve(root)
        yield from _workload(root, cluster)


def doubled(text: str) -> str:
    """Compose and Kubernetes both read `$` as the start of a variable."""
    return text.replace("$", "$$")


def _for_kubernetes(text: str) -> str:
    return with_references(doubled(text), "$({})")


def _expanded(text: Text, reference: Callable[[int], tuple[Text, int] | None]) -> Text:
    """With `$` for `$$`, and the value of each variable that `reference` finds at a position, with its end."""
    own, parts, at = text.escaping(_for_kubernetes), list[Text](), 0
    while (start := text.value.find("$", at)) >= 0:
        literal = Text("$"), start + 1 + text.value.startswith("$$", start)
        value, end = literal if literal[1] > start + 1 else reference(start) or literal
        parts += [own.part(at, start), substituted(own.part(start, end), value)]
        at = end
    return Text.joined([*parts, own.part(at)])


def _list_adder(node: Node, escape: Callable[[str], str] = _for_kubernetes) -> Callable[[list[str]], Edit]:
    flag = next((each for each in reversed(node.items) if each.value.startswith("--")), None)
    return lambda words: node.extend(list(map(escape, words)), flag)


def _settings(mapping: Node) -> list[Word]:
    """The flags of a mapping such as vLLM's config file."""
    entries = mapping.entries.items()
    return [word for key, node in entries for word in _setting(key.replace("_", "-"), node)]


def _setting(name: str, node: Node) -> list[Word]:
    return [Word(Text(word), Setting(node)) for word in setting_arguments(name, node.data)]


def as_settings(args: list[str], separator: str) -> dict[str, Any]:
    """Flags as a mapping: with dashes for vLLM's config file, and with underscores and typed values for Python."""
    settings = {}
    for flag in parse_flags(args):
        value = flag_json(args, flag.name) if len(flag.values) == 1 else flag.values or not flag.is_negated
        is_text = separator == "-" and isinstance(value, dict)
        settings[flag.name[2:].replace("-", separator)] = flag.values[0] if is_text else value
    return settings


def _hub_id(uri: str) -> list[Word]:
    """The model of a storage URI. One that is not on the hub keeps its URI, which no trial can load."""
    if found := re.fullmatch(r"(?:hf://|pvc\+hf://.*?/(?=[^/]+/[^/]+$))([^:]+)(?::(.+))?", uri):
        return implied(found[1], *(["--revision", found[2]] if found[2] else []))
    return implied(uri) if uri else []


# Kubernetes


class _Cluster:
    """The objects of one file."""

    def __init__(self, roots: list[Node]) -> None:
        self._roots = roots

    def config_map(self, reference: Node) -> Node | None:
        maps = (each for each in self._roots if each["kind"].value == "ConfigMap")
        return next((each["data"] for each in maps if each["metadata"]["name"].value == reference["name"].value), None)

    def runtime(self, name: str) -> Node | None:
        """The container of one of KServe's runtimes."""
        runtimes = (each for each in self._roots if each["kind"].value.endswith("ServingRuntime"))
        named = (each for each in runtimes if each["metadata"]["name"].value == name)
        return next((container for each in named for container in each["spec"]["containers"].items), None)


class _Container:
    """A container's variables, and its lists as Kubernetes expands them."""

    def __init__(self, node: Node, cluster: _Cluster, env: Mapping[str, str] | None = None) -> None:
        self.node, self.shell, self.notes = node, Shell(), list[str]()
        for name, value in (env or {}).items():
            self.shell.export(name, Text(value))
        for source in node["envFrom"].items:
            if data := cluster.config_map(source["configMapRef"]):
                for name, entry in data.entries.items():
                    self.shell.export(source["prefix"].value + name, entry.text)
            elif name := (source["configMapRef"] or source["secretRef"])["name"].value:
                self.notes.append(
                    f"The variables of `{name}` are not in the file; add those that matter to `engine.env`."
                )
        for entry in node["env"].items:
            name, source = entry["name"].value, entry["valueFrom"]["configMapKeyRef"]
            data = cluster.config_map(source)
            if data and data[source["key"].value]:
                self.shell.export(name, data[source["key"].value].text)
            else:
                self.shell.export(name, Text(unknown(name)) if entry["valueFrom"] else self.text(entry["value"]))

    def text(self, node: Node) -> Text:
        def reference(start: int) -> tuple[Text, int] | None:
            found = re.compile(r"\$\(([\w.-]+)\)").match(node.value, start)
            # Kubernetes leaves a name that it does not know, which in a script may be a command.
            value = found and (self.shell.lookup(found[1]) or (Text(unknown(found[1])) if found[1].isupper() else None))
            return (value, found.end()) if found and value else None

        return _expanded(node.text, reference)

    def words(self, items: Node) -> list[Word]:
        if items.value:
            raise InputError(f"line {items.text.line()}: `{items.key}` is a list in Kubernetes; give each word an item")
        return [Word(self.text(each), Item(each, _for_kubernetes)) for each in items.items]

    def server(self, words: list[Word], add: Callable[[list[str]], Edit]) -> Server:
        return self._placed(Server(words, add, env=self.shell.env))

    def servers(self) -> Iterator[Server]:
        """Those that its own `command` and `args` start."""
        named = is_named_vllm(self.node["image"].value, self.node["name"].value)
        command, args = self.words(self.node["command"]), self.words(self.node["args"])
        return map(self._placed, servers_in_container(command, args, self.shell, named_vllm=named))

    def _placed(self, server: Server) -> Server:
        resources = self.node["resources"]["requests"].entries | self.node["resources"]["limits"].entries
        gpus = next((each.count for name, each in resources.items() if name.endswith("/gpu")), None)
        return replace(server, pod_image=self.node["image"].value, gpus=gpus, notes=(*self.notes, *server.notes))


def _title(root: Node) -> str:
    return "/".join(filter(None, (root["kind"].value, root["metadata"]["name"].value))) or "container"


def _workload(root: Node, cluster: _Cluster) -> Iterator[Server]:
    """Any object with pods: a Deployment, a StatefulSet, a LeaderWorkerSet, or a resource of an operator."""
    containers = [each for node in root.walk() if node.key == "containers" for each in node.items]
    # Dynamo has a `mainContainer`, and vLLM's own chart an `image` with the command.
    containers += [node for node in root.walk() if node.key in ("mainContainer", "image") and node["command"].items]
    found = [(node, server) for node in containers for server in _Container(node, cluster).servers()]
    names = Counter(node["name"].value for node, _ in found)
    for node, server in found:
        above = [node]
        while parent := above[-1].parent:
            above.append(parent)
        replicas = next((each["replicas"].count for each in above if each["replicas"]), None)
        # Containers of one name differ in what holds them, such as `leaderTemplate`.
        parts = (each["name"].value or each.key for each in above[3 if names[node["name"].value] > 1 else 0 :])
        part = next((each for each in parts if each not in ("", "spec", "template", "podTemplate")), "")
        name = f"{_title(root)}/{part}" if len(found) > 1 else _title(root)
        yield replace(server, name=name, replicas=replicas, workload=root)


def _fragment(root: Node, cluster: _Cluster) -> Iterator[Server]:
    """A container without its pod, or only its list of words."""
    container = _Container(root, cluster)
    words = [word for each in (root["command"], root["args"], root) for word in container.words(each)]
    for server in servers_in_container([], words, container.shell, named_vllm=True):
        yield replace(server, name="container", pod_image=root["image"].value or None)


# vLLM production-stack

# The keys of `vllmConfig` that the chart is known to make flags of.
CHART_KEYS = (
    "enableChunkedPrefill", "enablePrefixCaching", "maxModelLen", "dtype", "tensorParallelSize", "maxNumSeqs",
    "gpuMemoryUtilization", "maxLoras",
)  # fmt: skip
_NOT_FLAGS = ("extraArgs", "v0", "v1", "prometheusMultiprocDir")
_MODEL_KEYS = {
    "enableLoRA": "enable-lora",
    "enableTool": "enable-auto-tool-choice",
    "toolCallParser": "tool-call-parser",
}


def dashed(key: str) -> str:
    return re.sub("[A-Z]", lambda found: f"-{found[0].lower()}", key)


def _production_stack(root: Node, cluster: _Cluster) -> Iterator[Server]:
    engine = root["servingEngineSpec"]
    for spec in (each for each in engine["modelSpec"].items if each["enabled"].data is not False):
        container = _Container(spec, cluster, {API_KEY: unknown(API_KEY)} if engine["vllmApiKey"] else None)
        config, words = spec["vllmConfig"], implied(spec["modelURL"].value)
        words += [word for key, name in _MODEL_KEYS.items() if spec[key].data for word in _setting(name, spec[key])]
        # Once `vllmConfig` has any key, the chart turns prefix caching off unless it is asked for.
        if config.entries and not config["enablePrefixCaching"]:
            words += implied("--no-enable-prefix-caching")
            container.notes.append("Prefix caching is off, as the chart sets it without `enablePrefixCaching: true`.")
        for key, node in config.entries.items():
            if key in CHART_KEYS:
                words += _setting(dashed(key), node)
            elif key not in _NOT_FLAGS:
                words += implied(*setting_arguments(dashed(key), node.data))
                container.notes.append(f"`{key}` was read as --{dashed(key)}; check that your chart passes it on.")
        words += container.words(config["extraArgs"])
        words += implied("--chat-template", f"/templates/{spec['chatTemplate'].value}") if spec["chatTemplate"] else []
        if spec["lmcacheConfig"]["enabled"].data:
            container.notes.append("The chart adds LMCache, which is not in the study.")

        def add(new: list[str], config: Node = config) -> Edit:
            first = {"enablePrefixCaching": True, "extraArgs": list(map(_for_kubernetes, new))}
            return _list_adder(config["extraArgs"])(new) if config.entries else config.put(first)

        server, image = container.server(words, add), f"{spec['repository'].value}:{spec['tag'].value}".strip(":")
        sizes = {"gpus": server.gpus or spec["requestGPU"].count, "replicas": spec["replicaCount"].count}
        yield replace(server, name=spec["name"].value, pod_image=image, **sizes)  # type: ignore[arg-type]


# KServe

# The Hugging Face runtime's own flags, each with vLLM's if there is one.
_RUNTIME_FLAGS = {
    "--model-id": "--model", "--model-name": "--served-model-name", "--model-revision": "--revision",
    "--max-length": "--max-model-len", "--model-dir": None, "--backend": None, "--task": None,
    "--disable-log-requests": None, "--http-port": None, "--grpc-port": None, "--enable-docs-url": None,
}  # fmt: skip


def _parallel_sizes(parallelism: Node) -> list[Word]:
    sizes = {kind: parallelism[kind].count or 1 for kind in ("tensor", "pipeline", "data")}
    return implied(
        *(word for kind, size in sizes.items() if size > 1 for word in (f"--{kind}-parallel-size", str(size)))
    )


def _llm_inference_service(root: Node, cluster: _Cluster) -> Iterator[Server]:
    spec = root["spec"]
    for part in filter(None, (spec, spec["prefill"])):
        containers = part["template"]["containers"]
        main = next((each for each in containers.items if each["name"].value == "main"), containers["main"])
        container, model = _Container(main, cluster), _hub_id(spec["model"]["uri"].value)
        about = {"name": _title(root) + ("" if part is spec else "/prefill"), "replicas": part["replicas"].count}
        if main["command"]:
            for server in container.servers():
                # KServe has put the model there.
                words = [
                    word._replace(text=model[0].text) if model and word.value == _KSERVE_MODEL else word
                    for word in server.words
                ]
                yield replace(server, words=words, **about)  # type: ignore[arg-type]
            continue
        words, add = _evaluated(container, containers)
        words = [*model, *_parallel_sizes(part["parallelism"]), *words, *_speculator(spec["speculator"])]
        server = container.server(words, add)
        env = {name: value for name, value in server.env.items() if name != _ADDITIONAL}
        yield replace(server, env=env, **about)  # type: ignore[arg-type]


def _evaluated(container: _Container, containers: Node) -> tuple[list[Word], Callable[[list[str]], Edit]]:
    """The arguments that KServe passes through bash's `eval`, those of its variable first, and how to add to them."""
    main, shell = container.node, container.shell
    variable = next((each for each in main["env"].items if each["name"].value == _ADDITIONAL), None)
    words = shell.split(shell.lookup(_ADDITIONAL) or Text(""))

    def escape(word: str) -> str:
        return _for_kubernetes(quoted(word))

    for item in main["args"].items:
        parts = shell.split(container.text(item))
        words += [Word(parts[0].text, Item(item, escape))] if len(parts) == 1 else parts

    def add(new: list[str]) -> Edit:
        entry = {"name": _ADDITIONAL, "value": " ".join(map(escape, new))}
        if main["args"].items or (variable and variable["valueFrom"]):
            return _list_adder(main["args"], escape)(new)
        if variable:
            return Server(words).adding(new) if words else variable["value"].put(entry["value"])
        return main["env"].extend([entry]) if main else containers.extend([{"name": "main", "env": [entry]}])

    return words, add


def _speculator(node: Node) -> list[Word]:
    """The flag that KServe makes of `spec.speculator`, whose values are all strings."""
    config = {key: typed_value(each.value) for key, each in node["config"].entries.items()}
    config |= {"model": model[0].value} if (model := _hub_id(node["model"]["uri"].value)) else {}
    return implied("--speculative-config", json.dumps(config)) if config else []


def _inference_service(root: Node, cluster: _Cluster) -> Iterator[Server]:
    predictor = root["spec"]["predictor"]
    node = predictor["model"]
    if not re.search("huggingface|vllm", node["modelFormat"]["name"].value + node["runtime"].value, re.IGNORECASE):
        return
    # The service's arguments and variables are added to those of its runtime.
    given, words, env = list[Word](), list[Word](), dict[str, str]()
    if runtime := cluster.runtime(node["runtime"].value):
        base = _Container(runtime, cluster)
        started = next(base.servers(), None) or base.server(base.words(runtime["args"]), _list_adder(runtime["args"]))
        env, title = started.env, root["metadata"]["name"].value
        given = [
            Word(Text(each.value.replace("{{.Name}}", title))) if "{{.Name}}" in each.value else each
            for each in started.words
        ]
    container = _Container(node, cluster, env)
    if node["runtime"].value and not runtime:
        fix = "add it as another document, or its flags to `engine.args`"
        container.notes.append(f"The runtime `{node['runtime'].value}` is not in the file; {fix}.")
    given += container.words(node["args"])
    for flag in parse_flags([each.value for each in given]):
        own = given[flag.position : flag.position + len(flag.words)]
        if flag.values == [_KSERVE_MODEL] and flag.name in ("", "--model") and node["storageUri"]:
            continue
        if flag.spelling not in _RUNTIME_FLAGS:
            words += own
        elif name := _RUNTIME_FLAGS[flag.spelling]:
            words += implied(name, *flag.values)
    model = [] if flag_value([each.value for each in words], "--model") else _hub_id(node["storageUri"].value)
    server = container.server([*model, *words], _list_adder(node["args"]))
    image = server.pod_image or (runtime["image"].value if runtime else "")
    yield replace(server, name=_title(root), pod_image=image, replicas=predictor["minReplicas"].count)


# llm-d's modelservice chart


def _llm_d(root: Node, cluster: _Cluster) -> Iterator[Server]:
    for role in (each for each in ("decode", "prefill") if root[each]["create"].data is not False):
        part = root[role]
        sizes = {"TP_SIZE": "tensor", "DP_SIZE": "data", "DP_SIZE_LOCAL": "dataLocal"}
        for node in part["containers"].items:
            container = _Container(node, cluster)
            container.shell.variables |= {
                name: Text(part["parallelism"][key].value or "1") for name, key in sizes.items()
            }
            if node["modelCommand"].value in ("vllmServe", "imageDefault"):
                words = [*_hub_id(root["modelArtifacts"]["uri"].value), *_parallel_sizes(part["parallelism"])]
                servers = [container.server([*words, *container.words(node["args"])], _list_adder(node["args"]))]
            else:
                servers = list(container.servers())
            yield from (replace(server, name=role, replicas=part["replicas"].count) for server in servers)


# Ray Serve LLM


def _ray_serve(root: Node) -> Iterator[Server]:
    for node in root.walk():
        if node.key == "serveConfigV2" and node.value:
            yield from (server for inner in documents(node.text) for server in _ray_serve(inner))
        elif loading := node["model_loading_config"]:
            source, kwargs = loading["model_source"], node["engine_kwargs"]
            model = source.value or source["bucket_uri"].value or loading["model_id"].value

            def add(words: list[str], kwargs: Node = kwargs) -> Edit:
                return kwargs.add(as_settings(words, "_"))

            yield Server(
                [*implied(model), *_settings(kwargs)],
                add,
                name="/".join(filter(None, (loading["model_id"].value, node.key))),
                env={name: each.value for name, each in node["runtime_env"]["env_vars"].entries.items()},
                pod_image="",
                replicas=node["deployment_config"]["num_replicas"].count,
            )


# Compose

# The keys of a service that a trial keeps, as options of `docker run`.
_RUN_OPTIONS = {
    "ipc": "--ipc", "shm_size": "--shm-size", "runtime": "--runtime", "user": "--user", "working_dir": "--workdir",
    "cpuset": "--cpuset-cpus", "devices": "--device", "group_add": "--group-add", "cap_add": "--cap-add",
    "security_opt": "--security-opt",
}  # fmt: skip


class _Compose:
    """A Compose file's values, as Compose interpolates them."""

    def __init__(self, root: Node, around: Surroundings) -> None:
        self.root, self.folder, self.outside = root, around.folder, Shell({**around.dotenv, **around.environ})

    def text(self, text: Text) -> Text:
        def reference(start: int) -> tuple[Text, int] | None:
            is_variable = re.compile(r"\$[{A-Za-z_]").match(text.value, start)
            return self.outside.expansion(text, start, self.text) if is_variable else None

        return _expanded(text, reference)

    def value(self, node: Node) -> str:
        return self.text(node.text).value

    def count(self, node: Node) -> int | None:
        return int(value) if re.fullmatch("[0-9]{1,9}", value := self.value(node)) else None

    def words(self, node: Node) -> list[Word]:
        """Compose splits a string itself, with no shell."""
        items = [Word(self.text(each.text), Item(each, doubled)) for each in node.items]
        return items or self.outside.split(self.text(node.text), expand=False)

    def shell(self, environment: Node) -> Shell:
        """The container's variables. One without a value is passed on from outside."""
        given = {name: self.text(each.text) if each else None for name, each in environment.entries.items()}
        for text in (self.text(each.text) for each in environment.items):
            name, equals, _ = text.value.partition("=")
            given[name] = text.part(len(name) + 1) if equals else None
        shell = Shell()
        for name, value in given.items():
            shell.export(name, value or self.outside.lookup(name) or Text(unknown(name)))
        return shell

    def path(self, path: str) -> str:
        home = self.outside.environ.get("HOME", "~")
        return os.path.normpath(Path(self.folder, home + path[1:] if path.startswith("~") else path))

    def volume(self, node: Node) -> str:
        parts = [self.value(node["source"]), self.value(node["target"]), "ro" if node["read_only"].data else ""]
        source, *rest = self.value(node).split(":") if node.value else filter(None, parts)
        if rest and (declared := self.root["volumes"].entries.get(source)) is not None:
            project = re.sub(r"[^a-z0-9_-]", "", (self.root["name"].value or Path(self.folder).name).lower())
            source = self.value(declared["name"]) or (source if declared["external"] else f"{project}_{source}")
        return ":".join([self.path(source) if source.startswith((".", "~")) else source, *rest])

    def run_options(self, service: Node) -> Iterator[str]:
        for key, option in _RUN_OPTIONS.items():
            for each in service[key].items or [service[key]]:
                yield from (option, self.value(each)) if each.value else ()
        yield from ["--privileged"] if service["privileged"].data else []
        for each in service["volumes"].items:
            yield from ("-v", self.volume(each)) if each.value or each["source"] else ()


def _compose(root: Node, around: Surroundings) -> Iterator[Server]:
    file = _Compose(root, around)
    for name, service in root["services"].entries.items():
        image, shell = file.value(service["image"]), file.shell(service["environment"])
        entrypoint, command = file.words(service["entrypoint"]), file.words(service["command"])
        devices = [*service["deploy"]["resources"]["reservations"]["devices"].items, *service["gpus"].items]
        gpus = next((file.count(each["count"]) or len(each["device_ids"].items) for each in devices), None)
        files = [file.value(each["path"] or each) for each in service["env_file"].items or [service["env_file"]]]
        for server in servers_in_container(entrypoint, command, shell, named_vllm=is_named_vllm(image, name)):
            yield replace(
                server,
                name=name,
                container=parse_run(["docker", "run", *file.run_options(service), image]) if image else None,
                pod_image=None if image else "",
                env_files=tuple(file.path(each) for each in files if each),
                gpus=gpus or None,
                replicas=file.count(service["deploy"]["replicas"] or service["scale"]),
            )
