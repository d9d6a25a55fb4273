"""The part of vLLM's HTTP server that we use, on a real model through transformers and peft.

It keeps the traps of the real one: log-probabilities come before the temperature unless it is told otherwise, sampling
defaults to top-k, an adapter's name keeps the first weights that it was given, a refused adapter is a 500, and new
weights are hidden by the old ones' cache. `make test-backends` can use a real vLLM instead.
"""

import argparse
import base64
import io
import json
import os
import socket
import sys
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from types import MappingProxyType
from urllib.parse import urlsplit

import torch
from safetensors.torch import load_file
from transformers import (
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
    TopKLogitsWarper,
    TopPLogitsWarper,
)


class Refusal(Exception):
    pass


def load(folder):
    sees_images = "vision_config" in json.loads(Path(folder, "config.json").read_text())
    kind = AutoModelForImageTextToText if sees_images else AutoModelForCausalLM
    return kind.from_pretrained(folder, dtype=torch.float32)


class StandIn(ThreadingHTTPServer):
    request_queue_size = 1024
    processor_options = MappingProxyType({})

    def __init__(self, folder, port=0, max_model_len=2048, max_lora_rank=16, processed=False, dev_mode=False):
        """With a `max_lora_rank` of 0 it takes no adapters."""
        self.folder, self.max_model_len, self.max_lora_rank = str(folder), max_model_len, max_lora_rank
        self.processed, self.dev_mode, self.asleep = processed, dev_mode, False
        self.model = self.newest = load(folder)
        self.has_old_image_features = False
        self.adapters, self.loaded, self.prompts = {}, set(), []
        self.lock = threading.Lock()
        if isinstance(port, str):  # The path of a socket file.
            self.address_family = socket.AF_UNIX
            self.server_bind = lambda: self.socket.bind(port)
        super().__init__(("127.0.0.1", port), Handler)
        self.url = f"http://127.0.0.1:{getattr(self, 'server_port', None)}"

    def answer(self, route, body):
        if route == "/health":
            return {}
        if route == "/v1/models":
            return {"data": [{"id": self.folder, "root": self.folder, "max_model_len": self.max_model_len}]}
        with self.lock, torch.no_grad():
            if route == "/detokenize":
                return {"prompt": AutoTokenizer.from_pretrained(self.folder).decode(body["tokens"])}
            if route == "/v1/completions" and "prompt_logprobs" in body:
                return {"choices": [{"prompt_logprobs": self.score(body["prompt"])}]}
            if route == "/v1/completions":
                return {"choices": [self.complete(body)]}
            if route == "/v1/chat/completions":
                return self.chat(body)
            if route == "/v1/load_lora_adapter" and self.max_lora_rank:
                return self.load_adapter(body["lora_name"], Path(body["lora_path"]))
            if route == "/v1/unload_lora_adapter" and self.max_lora_rank:
                return self.loaded.discard(body["lora_name"])
            if self.dev_mode:
                return self.answer_a_developer(route, body)
        raise Refusal(404, "Not Found")

    def score(self, prompt):
        logprobs = self.model(torch.tensor([prompt])).logits[0].log_softmax(-1)
        return [None, *({token: {"logprob": logprobs[at, token].item()}} for at, token in enumerate(prompt[1:]))]

    def answer_a_developer(self, route, body):
        if route == "/collective_rpc" and body["method"] == "reload_weights":
            self.require_awake()
            folder = Path(body["kwargs"]["weights_path"])
            if self.max_lora_rank or [path.name for path in folder.glob("*.safetensors")] != ["model.safetensors"]:
                raise Refusal(500, "There is no module or parameter of that name.")
            shapes = {name: weight.shape for name, weight in load_file(folder / "model.safetensors").items()}
            if empty := [name for name, shape in shapes.items() if not shape.numel()]:
                raise Refusal(500, f"Attempted to load an empty weight into {empty[0]}.")
            self.newest, self.has_old_image_features = load(folder), True
        elif route == "/reset_encoder_cache":
            self.has_old_image_features = False
        elif route in ("/reset_prefix_cache", "/sleep"):
            self.model = self.newest
            self.asleep |= route == "/sleep"
        elif route == "/wake_up":
            self.asleep = False
        elif route != "/is_sleeping":
            raise Refusal(404, "Not Found")
        return {"is_sleeping": self.asleep}

    def require_awake(self):
        if self.asleep:
            raise Refusal(400, "A real server would hang or crash here, since it is asleep.")

    def load_adapter(self, name, folder):
        from peft import PeftModel

        self.require_awake()
        if (rank := json.loads((folder / "adapter_config.json").read_text())["r"]) > self.max_lora_rank:
            raise Refusal(500, f"LoRA rank {rank} is greater than max_lora_rank {self.max_lora_rank}.")
        self.adapters.setdefault(name, PeftModel.from_pretrained(load(self.folder), folder))
        self.loaded.add(name)

    def chat(self, body):
        import jinja2
        import PIL.Image

        from spa_rl.models.vision import processor_class

        if "--trust-request-chat-template" not in sys.argv:
            raise Refusal(400, "Chat template is passed with request, but --trust-request-chat-template is not set.")
        if body.get("mm_processor_kwargs"):
            raise Refusal(400, "A request may not set mm_processor_kwargs.")
        if self.has_old_image_features:
            raise Refusal(400, "A real server would use the old weights' image features here, or crash.")
        urls = [part["image_url"]["url"] for message in body["messages"] for part in message["content"]]
        images = [PIL.Image.open(io.BytesIO(base64.b64decode(url.partition(",")[2]))) for url in urls]
        text = jinja2.Template(body["chat_template"]).render(body["chat_template_kwargs"])
        processor = processor_class(self.model.config.model_type).from_pretrained(self.folder)
        inputs = processor(text=[text], images=[images], return_tensors="pt", **self.processor_options)
        prompt = inputs["input_ids"][0].tolist()
        pixels = {name: value for name, value in inputs.items() if name.startswith(("pixel", "image"))}
        choice = self.complete(body | {"prompt": prompt}, pixels)
        scores = [{"logprob": logprob} for logprob in choice["logprobs"]["token_logprobs"]]
        return {"prompt_token_ids": prompt, "choices": [choice | {"logprobs": {"content": scores}}]}

    def complete(self, body, pixels=None):
        self.require_awake()
        if body["model"] not in (self.folder, *self.loaded):
            raise Refusal(404, f"The model `{body['model']}` does not exist.")
        if len(body["prompt"]) + body["max_tokens"] > self.max_model_len:
            raise Refusal(400, f"This model's maximum context length is {self.max_model_len} tokens.")
        self.prompts.append(body["prompt"])
        model = self.adapters.get(body["model"], self.model)
        generator = torch.Generator().manual_seed(body["seed"])
        tokens, logprobs = [], []
        while len(tokens) < body["max_tokens"] and not (tokens and tokens[-1] in body["stop_token_ids"]):
            row = torch.tensor([body["prompt"] + tokens])
            seen = dict(pixels or {})
            if "image_grid_thw" in seen:
                seen["mm_token_type_ids"] = (row == model.config.image_token_id).int()
            raw = model(row, **seen, use_cache=False, logits_to_keep=1).logits[:, -1]
            logits = process(raw, body) if body["temperature"] else raw
            drawn = logits.softmax(-1).multinomial(1, generator=generator) if body["temperature"] else logits.argmax()
            tokens.append(drawn.item())
            logprobs.append((logits if self.processed else raw).log_softmax(-1)[0, tokens[-1]].item())
        return {
            "token_ids": tokens if body.get("return_token_ids") else None,
            "logprobs": None if body.get("logprobs") is None else {"token_logprobs": logprobs},
            "finish_reason": "stop" if tokens[-1] in body["stop_token_ids"] else "length",
        }


def process(logits, body):
    logits = logits / body["temperature"]
    if (top_k := body.get("top_k", 1)) > 0:
        logits = TopKLogitsWarper(top_k)(None, logits)
    return TopPLogitsWarper(body["top_p"])(None, logits) if body["top_p"] < 1 else logits


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        try:
            status, answer = 200, self.server.answer(urlsplit(self.path).path, body)
        except Refusal as refusal:
            status, answer = refusal.args[0], {"error": {"message": refusal.args[1]}}
        with suppress(ConnectionError):
            self.send_response(status)
            self.end_headers()
            self.wfile.write(json.dumps(answer).encode())

    do_POST = do_GET

    def log_message(self, *_):
        pass


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("model")
    parser.add_argument("--uds")
    parser.add_argument("--max-model-len", type=int)
    parser.add_argument("--enable-lora", action="store_true")
    parser.add_argument("--max-lora-rank", type=int, default=16)
    parser.add_argument("--logprobs-mode")
    parser.add_argument("--mm-processor-kwargs", type=json.loads, default={})
    flags, _ = parser.parse_known_args()
    assert "RANK" not in os.environ, "a server must not inherit its trainer's rank"
    print(f"GPU {os.environ['CUDA_VISIBLE_DEVICES']}", flush=True)
    torch.set_num_threads(1)
    StandIn.processor_options = flags.mm_processor_kwargs
    lora = flags.enable_lora and os.environ["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] == "True"
    options = flags.logprobs_mode == "processed_logprobs", os.environ.get("VLLM_SERVER_DEV_MODE") == "1"
    StandIn(flags.model, flags.uds, flags.max_model_len, lora * flags.max_lora_rank, *options).serve_forever()
