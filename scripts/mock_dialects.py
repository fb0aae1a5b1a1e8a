"""How vLLM 0.36 and SGLang 1.0.1 spell their pages, metrics, errors, chunks and answers."""

import time
from abc import ABC, abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from http import HTTPStatus
from typing import ClassVar

from bench import Json
from mock_model import CONTEXT, END_ID, POOL_TOKENS, Choice, Engine, Job, RefusalError

# A metric's name, its own labels and its value.
Sample = tuple[str, Json, float]


def counts(prompt: int, completion: int) -> Json:
    return {"prompt_tokens": prompt, "total_tokens": prompt + completion, "completion_tokens": completion}


def totals(job: Job) -> tuple[int, int, int]:
    """Of prompt, output and reasoning tokens."""
    made = [(choice.made, choice.reasoning_tokens(choice.made)) for choice in job.choices]
    output, reasoning = map(sum, zip(*made, strict=True))
    return sum(len(choice.prompt) for choice in job.firsts), output, reasoning


def option(job: Job, name: str) -> bool:
    return bool((job.body.get("stream_options") or {}).get(name))


def present(fields: Json) -> Json:
    return {name: value for name, value in fields.items() if value is not None}


def logprobs(choice: Choice, places: range, has_offsets: bool) -> Json | None:
    body = choice.job.body
    if choice.job.is_chat and body.get("logprobs"):
        count, content = body.get("top_logprobs") or 0, []
        for place in places:
            ranked = choice.tokens[place].ranked(count)
            entries = [{"token": text, "logprob": value, "bytes": list(text.encode())} for text, value in ranked]
            content.append({**entries[0], "top_logprobs": entries[:count]})
        return {"content": content}
    if choice.job.is_chat or body.get("logprobs") is None:
        return None
    each = [choice.tokens[place].ranked(body["logprobs"]) for place in places]
    return {
        "text_offset": [place if has_offsets else -1 for place in places],
        "token_logprobs": [ranked[0][1] for ranked in each],
        "tokens": [ranked[0][0] for ranked in each],
        "top_logprobs": [dict(ranked) for ranked in each],
    }


def calls(choice: Choice) -> Iterator[tuple[int, Json]]:
    for token in choice.tokens:
        if token.kind == "call":
            yield token.call, {"name": token.text, "arguments": choice.text("arguments", token.call)}


def token_ids(choice: Choice, places: range) -> list[int] | None:
    return [choice.tokens[place].id for place in places] if choice.job.body.get("return_token_ids") else None


def prompt_ids(choice: Choice) -> list[int] | None:
    return choice.prompt if choice.job.body.get("return_token_ids") else None


@dataclass
class Dialect(ABC):
    """`name` is what clients ask for, and `model` is the name or folder that the weights came from."""

    name: str
    model: str
    engine: Engine

    # Cache hits come in blocks of this many tokens.
    block = 1
    # Whether a stream's headers wait for its first chunk.
    holds_headers = False
    tokenize_prefixes: ClassVar[tuple[str, ...]] = ("",)
    detokenized = "prompt"

    @abstractmethod
    def needs_key(self, path: str) -> bool: ...

    @abstractmethod
    def pages(self) -> dict[str, Json | str]: ...

    @abstractmethod
    def samples(self) -> list[Sample]: ...

    @abstractmethod
    def error(self, refusal: RefusalError, is_event: bool) -> Json: ...

    @abstractmethod
    def check(self, job: Job) -> None: ...

    @abstractmethod
    def identity(self, job: Job, random: str) -> Json:
        """The fields that every chunk begins with."""

    @abstractmethod
    def chunks(self, choice: Choice, place: int) -> Iterator[Json]:
        """Those that a token brings."""

    @abstractmethod
    def last_chunks(self, job: Job, has_failed: bool) -> Iterator[Json]: ...

    @abstractmethod
    def whole(self, job: Job) -> Json: ...

    def card(self, owner: str, root: str) -> Json:
        card = {"id": self.name, "object": "model", "created": int(time.time()), "owned_by": owner, "root": root}
        return card | {"parent": None, "max_model_len": CONTEXT}

    def metrics(self) -> str:
        lines, typed = [], set()
        for name, labels, value in self.samples():
            if name not in typed:
                typed.add(name)
                lines.append(f"# TYPE {name} {'counter' if name.endswith('_total') else 'gauge'}")
            spelled = ",".join(f'{label}="{text}"' for label, text in sorted(labels.items()))
            lines.append(f"{name}{{{spelled}}} {float(value)}")
        return "\n".join([*lines, ""])


class Vllm(Dialect):
    block = 16
    fingerprint = "vllm-0.36.0-5e1f09c4"

    def needs_key(self, path: str) -> bool:
        return path.startswith("/v1")

    def pages(self) -> dict[str, Json | str]:
        permission = {"id": "modelperm-0", "object": "model_permission", "allow_sampling": True, "organization": "*"}
        models = {"object": "list", "data": [self.card("vllm", self.model) | {"permission": [permission]}]}
        return {"/v1/models": models, "/health": "", "/version": {"version": "0.36.0"}}

    def samples(self) -> list[Sample]:
        engine, count = self.engine, self.engine.counts
        pool = {"block_size": self.block, "num_gpu_blocks": POOL_TOKENS // self.block}
        samples: list[Sample] = [
            ("num_requests_running", {}, len(engine.running)),
            ("num_requests_waiting", {}, len(engine.waiting)),
            ("kv_cache_usage_perc", {}, engine.used_tokens / POOL_TOKENS),
            ("prefix_cache_queries_total", {}, count["prompt"]),
            ("prefix_cache_hits_total", {}, count["cached"]),
            ("num_preemptions_total", {}, 0),
            ("prompt_tokens_total", {}, count["prompt"]),
            ("prompt_tokens_by_source_total", {"source": "local_compute"}, count["prompt"] - count["cached"]),
            ("prompt_tokens_by_source_total", {"source": "local_cache_hit"}, count["cached"]),
            ("prompt_tokens_cached_total", {}, count["cached"]),
            ("generation_tokens_total", {}, count["output"]),
            ("request_success_total", {"finished_reason": "stop"}, count["stop"]),
            ("request_success_total", {"finished_reason": "length"}, count["length"]),
        ]
        common = {"engine": 0, "model_name": self.name}
        info = ("vllm:cache_config_info", pool | {"engine": 0, "kv_cache_size_tokens": POOL_TOKENS}, 1)
        return [*((f"vllm:{name}", common | labels, value) for name, labels, value in samples), info]

    def error(self, refusal: RefusalError, is_event: bool) -> Json:
        kind = {400: "BadRequestError", 404: "NotFoundError"}.get(refusal.status, "InternalServerError")
        return {"error": {"message": refusal.message, "type": kind, "param": refusal.param, "code": refusal.status}}

    def check(self, job: Job) -> None:
        body, salt = job.body, job.body.get("cache_salt")
        if body.get("stream_options") and not body.get("stream"):
            raise RefusalError(400, "Stream options need `stream=True`.", "stream_options")
        if salt is not None and (not 0 < len(salt) <= 128 or set(salt) & set("@/\\\0")):
            raise RefusalError(400, "cache_salt must be 1 to 128 characters, with no @, slash or NUL.", "cache_salt")
        if body.get("model") not in (None, "", self.name):
            raise RefusalError(404, f"The model `{body['model']}` does not exist.", "model")

    def identity(self, job: Job, random: str) -> Json:
        return {"id": f"{'chatcmpl' if job.is_chat else 'cmpl'}-{random}", "model": self.name}

    def cached(self, job: Job) -> Json:
        """Of a list of prompts, it reports only the first."""
        first = job.choices[0]
        created = len(first.prompt) - len(first.prompt) % self.block - first.cached
        return {"cached_tokens": first.cached} | ({"created_cache_tokens": created} if job.is_chat else {})

    def usage(self, job: Job) -> Json:
        prompt, output, reasoning = totals(job)
        details = {"reasoning_tokens": reasoning} if job.is_chat else None
        return counts(prompt, output) | {
            "prompt_tokens_details": self.cached(job),
            "completion_tokens_details": details,
        }

    def running_usage(self, choice: Choice, count: int) -> Json:
        job, usage = choice.job, counts(len(choice.prompt), count)
        if job.is_chat:
            usage["completion_tokens_details"] = {"reasoning_tokens": choice.reasoning_tokens(count)}
        if count == 0:
            usage["prompt_tokens_details"] = self.cached(job)
        return {"usage": usage} if option(job, "include_usage") and option(job, "continuous_usage_stats") else {}

    def ending(self, choice: Choice) -> Json:
        is_named = choice.finish == "tool_calls" and isinstance(choice.job.body.get("tool_choice"), dict)
        return {"finish_reason": "stop" if is_named else choice.finish, "stop_reason": choice.stop}

    def transfer(self, job: Job) -> Json | None:
        """What the prefill half of a disaggregated pair hands on."""
        return {"do_remote_prefill": True, "remote_block_ids": [1, 2]} if job.body.get("kv_transfer_params") else None

    def delta(self, choice: Choice, place: int) -> Json:
        token = choice.tokens[place]
        match token.kind:
            case "call":
                call = {"id": f"chatcmpl-tool-{choice.call_id(token.call)}", "type": "function", "index": token.call}
                return {"tool_calls": [call | {"function": {"name": token.text}}]}
            case "arguments":
                return {"tool_calls": [{"index": token.call, "function": {"arguments": token.text}}]}
            case "hidden":
                return {}
            case kind:
                return {kind: token.text}

    def chunks(self, choice: Choice, place: int) -> Iterator[Json]:
        job, here, is_last = choice.job, range(place, place + 1), place + 1 == len(choice.tokens)
        if job.is_chat and (choice.index, place) == (0, 0):
            for each in job.choices:
                role = {"index": each.index, "delta": {"role": "assistant", "content": ""}}
                chunk = {"choices": [role | {"logprobs": None, "finish_reason": None}]}
                yield {
                    **chunk,
                    **self.running_usage(each, 0),
                    "prompt_token_ids": prompt_ids(each),
                    "prompt_text": None,
                }
        part: Json = {"index": choice.index, "logprobs": logprobs(choice, here, has_offsets=True)}
        part |= {"finish_reason": None, "token_ids": token_ids(choice, here)}
        if job.is_chat:
            part["delta"] = self.delta(choice, place)
            if not (part["delta"] or is_last or part["logprobs"] or part["token_ids"]):
                return
        else:
            part |= {"text": choice.tokens[place].text, "stop_reason": None, "weight_versions": None}
            part["prompt_token_ids"] = None if place else prompt_ids(choice)
        more: Json = {"kv_transfer_params": self.transfer(job) if is_last else None}
        if is_last:
            part |= self.ending(choice) | {"weight_versions": None}
            more |= {} if option(job, "include_usage") else {"system_fingerprint": self.fingerprint}
        yield {"choices": [part], **self.running_usage(choice, place + 1), **more}

    def last_chunks(self, job: Job, has_failed: bool) -> Iterator[Json]:
        if option(job, "include_usage") and not has_failed:
            yield {"choices": [], "usage": present(self.usage(job)), "system_fingerprint": self.fingerprint}

    def whole_choice(self, choice: Choice) -> Json:
        places = range(len(choice.tokens))
        part: Json = {"index": choice.index, "logprobs": logprobs(choice, places, has_offsets=True)}
        part |= self.ending(choice) | {"token_ids": token_ids(choice, places)}
        part |= dict.fromkeys(["routed_experts", "weight_versions"])
        if not choice.job.is_chat:
            return part | {
                "text": choice.text("content"),
                "prompt_logprobs": None,
                "prompt_token_ids": prompt_ids(choice),
            }
        message: Json = {"role": "assistant", "content": choice.text("content") or None}
        message |= dict.fromkeys(["refusal", "audio", "function_call"]) | {
            "reasoning": choice.text("reasoning") or None
        }
        for number, function in calls(choice):
            call = {"id": f"chatcmpl-tool-{choice.call_id(number)}", "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(call)
        return part | {"message": message}

    def whole(self, job: Job) -> Json:
        answer: Json = {"choices": [self.whole_choice(choice) for choice in job.choices], "usage": self.usage(job)}
        answer |= {"system_fingerprint": self.fingerprint, "kv_transfer_params": self.transfer(job)}
        if job.is_chat:
            answer |= {"prompt_logprobs": None, "prompt_token_ids": prompt_ids(job.choices[0]), "prompt_text": None}
        return answer | dict.fromkeys(["service_tier", "ec_transfer_params", "metrics"])


class Sglang(Dialect):
    holds_headers = True
    tokenize_prefixes = ("", "/v1")
    detokenized = "text"

    def needs_key(self, path: str) -> bool:
        return not path.startswith(("/health", "/ready", "/metrics"))

    def pages(self) -> dict[str, Json | str]:
        names = {"model_path": self.model, "served_model_name": self.name, "tokenizer_path": self.model}
        names |= {"weight_version": "default", "reasoning_parser": "qwen3", "tool_call_parser": "qwen"}
        kind = {"is_generation": True, "model_type": "llama", "architectures": ["LlamaForCausalLM"]}
        server: Json = {
            "version": "1.0.1",
            "enable_metrics": True,
            "enable_cache_report": True,
            "page_size": self.block,
        }
        server |= {"max_total_num_tokens": POOL_TOKENS, "max_req_input_len": CONTEXT - 6, "max_running_requests": None}
        server["internal_states"] = [{"effective_max_running_requests_per_dp": self.engine.slots}]
        models = {"object": "list", "data": [self.card("sglang", self.name)]}
        pages: dict[str, Json | str] = dict.fromkeys(["/health", "/health_generate", "/ready"], "")
        return pages | {"/v1/models": models, "/model_info": {**names, **kind}, "/server_info": {**names, **server}}

    def samples(self) -> list[Sample]:
        engine, count = self.engine, self.engine.counts
        of_scheduler: list[Sample] = [
            ("num_running_reqs", {}, len(engine.running)),
            ("num_queue_reqs", {}, len(engine.waiting)),
            ("num_used_tokens", {}, engine.used_tokens),
            ("token_usage", {}, engine.used_tokens / POOL_TOKENS),
            ("max_total_num_tokens", {}, POOL_TOKENS),
            ("context_len", {}, CONTEXT),
            ("realtime_tokens_total", {"mode": "prefill_compute"}, count["prompt"] - count["cached"]),
            ("realtime_tokens_total", {"mode": "prefill_cache"}, count["cached"]),
            ("realtime_tokens_total", {"mode": "decode"}, count["output"] - count["begun"]),
        ]
        at_the_end: list[Sample] = [
            ("prompt_tokens_total", {"is_streaming": "true"}, count["ended_prompt"]),
            ("generation_tokens_total", {"is_streaming": "true"}, count["ended_output"]),
            ("cached_tokens_total", {"cache_source": "device"}, count["ended_cached"]),
            ("num_requests_total", {"is_streaming": "true"}, count["stop"] + count["length"]),
        ]
        ranks: Json = dict.fromkeys(["tp_rank", "pp_rank", "moe_ep_rank"], 0)
        ranks["engine_type"] = "unified"
        samples = [(name, labels | ranks, value) for name, labels, value in of_scheduler] + at_the_end
        common = {"model_name": self.name}
        # A counter is on the page only once it has risen.
        shown = [(name, labels, value) for name, labels, value in samples if value or not name.endswith("_total")]
        return [(f"sglang:{name}", labels | common, value) for name, labels, value in shown]

    def error(self, refusal: RefusalError, is_event: bool) -> Json:
        kind = "BadRequestError" if refusal.status == 400 else HTTPStatus(refusal.status).name
        flat = {"object": "error", "message": refusal.message, "type": kind, "param": None, "code": refusal.status}
        return {"error": flat} if is_event else flat

    def check(self, job: Job) -> None:
        if job.is_chat and job.body.get("stream") and job.body.get("return_token_ids"):
            raise RefusalError(400, "return_token_ids is not supported with streaming.")

    def identity(self, job: Job, random: str) -> Json:
        return {"id": job.body.get("rid") or random, "model": job.body.get("model", "default")}

    def usage(self, prompt: int, output: int, reasoning: int, cached: int | None) -> Json:
        details = {"prompt_tokens_details": None if cached is None else {"cached_tokens": cached}}
        thought = {"reasoning_tokens": reasoning}
        return {**counts(prompt, output), **details, **thought, "completion_tokens_details": thought}

    def total_usage(self, job: Job) -> Json:
        return self.usage(*totals(job), sum(choice.cached for choice in job.firsts))

    def ending(self, choice: Choice) -> Json:
        matched = None if choice.finish == "length" else choice.stop or END_ID
        return {"finish_reason": choice.finish, "matched_stop": matched}

    def extension(self, job: Job) -> Json:
        details = {"cached_tokens_details": {"device": job.choices[0].cached, "host": 0}}
        return {"sglext": details} if job.body.get("return_cached_tokens_details") else {}

    def part(self, choice: Choice, **fields: object) -> Json:
        return {"index": choice.index, "logprobs": None, "finish_reason": None, "matched_stop": None, **fields}

    def chunks(self, choice: Choice, place: int) -> Iterator[Json]:
        job, token, here = choice.job, choice.tokens[place], range(place, place + 1)
        scores, usage = logprobs(choice, here, has_offsets=False), None
        if option(job, "continuous_usage_stats"):
            cached = choice.cached if job.is_chat else None
            usage = self.usage(len(choice.prompt), place + 1, choice.reasoning_tokens(place + 1), cached)
        if not job.is_chat:
            ids = {"token_ids": token_ids(choice, here), "prompt_token_ids": None if place else prompt_ids(choice)}
            part = self.part(choice, text=token.text, logprobs=scores, **present(ids))
            yield {"choices": [part | self.ending(choice) if place + 1 == len(choice.tokens) else part], "usage": usage}
            return
        delta: Json = {"reasoning_content": None}
        if place == 0:
            yield {"choices": [self.part(choice, delta=delta | {"role": "assistant", "content": ""})]}
        if token.kind in ("call", "arguments"):
            opens = token.kind == "call"
            function = {"name": token.text if opens else None, "arguments": "" if opens else token.text}
            call = {"id": f"call_{choice.call_id(token.call)}" if opens else None, "index": token.call}
            more = {"role": None, "content": None, "tool_calls": [{**call, "type": "function", "function": function}]}
            yield {"choices": [self.part(choice, delta=delta | more)], "usage": usage}
        elif token.text:
            delta["content" if token.kind == "content" else "reasoning_content"] = token.text
        if any(delta.values()) or scores:
            yield present({"choices": [self.part(choice, delta=delta, logprobs=scores)], "usage": usage})

    def last_chunks(self, job: Job, has_failed: bool) -> Iterator[Json]:
        if job.is_chat and not has_failed:
            for choice in sorted(job.choices, key=lambda choice: choice.made):
                yield {"choices": [self.part(choice, delta={"reasoning_content": None}, **self.ending(choice))]}
        if extension := self.extension(job):
            yield {"choices": [], "usage": None, **extension}
        if option(job, "include_usage"):
            yield {"choices": [], "usage": self.total_usage(job)}

    def whole_choice(self, choice: Choice) -> Json:
        places = range(len(choice.tokens))
        part = self.part(choice, logprobs=logprobs(choice, places, has_offsets=False), **self.ending(choice))
        ids = "response_token_ids" if choice.job.is_chat else "token_ids"
        part |= present({ids: token_ids(choice, places), "prompt_token_ids": prompt_ids(choice)})
        if not choice.job.is_chat:
            return part | {"text": choice.text("content")}
        message: Json = {"role": "assistant", "content": choice.text("content")}
        message["reasoning_content"] = choice.text("reasoning") or None
        for number, function in calls(choice):
            call = {"id": f"call_{choice.call_id(number)}", "index": number, "type": "function", "function": function}
            message.setdefault("tool_calls", []).append(call)
        return part | {"message": message}

    def whole(self, job: Job) -> Json:
        answer = {"choices": [self.whole_choice(choice) for choice in job.choices], "usage": self.total_usage(job)}
        return {**answer, "metadata": {"weight_version": "default"}, **self.extension(job)}
