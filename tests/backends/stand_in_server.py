"""The part of vLLM's HTTP server that we use, on a real model through transformers and peft.

It keeps the traps of the real one: log-probabilities come before the temperature, sampling defaults to top-k,
and an adapter's name keeps the first weights that it was given. `make test-backends` can use a real vLLM instead.
"""

import argparse
import json
import os
import threading
from contextlib import suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import torch
from transformers import AutoModelForCausalLM


class Refusal(Exception):
    pass


class StandIn(ThreadingHTTPServer):
    request_queue_size = 1024

    def __init__(self, folder, port=0, max_model_len=2048, enable_lora=True):
        self.folder, self.max_model_len, self.enable_lora = str(folder), max_model_len, enable_lora
        self.model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)
        self.adapters, self.loaded, self.prompts = {}, set(), []
        self.lock = threading.Lock()
        super().__init__(("127.0.0.1", port), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"

    def answer(self, route, body):
        if route == "/health":
            return {}
        if route == "/v1/models":
            return {"data": [{"id": self.folder, "root": self.folder, "max_model_len": self.max_model_len}]}
        if route == "/v1/completions":
            with self.lock, torch.no_grad():
                return {"choices": [self.complete(body)]}
        if route == "/v1/load_lora_adapter" and self.enable_lora:
            from peft import PeftModel

            with self.lock:
                base = AutoModelForCausalLM.from_pretrained(self.folder, dtype=torch.float32)
                self.adapters.setdefault(body["lora_name"], PeftModel.from_pretrained(base, body["lora_path"]))
                self.loaded.add(body["lora_name"])
            return {}
        if route == "/v1/unload_lora_adapter" and self.enable_lora:
            self.loaded.discard(body["lora_name"])
            return {}
        raise Refusal(404, "Not Found")

    def complete(self, body):
        if body["model"] not in (self.folder, *self.loaded):
            raise Refusal(404, f"The model `{body['model']}` does not exist.")
        if len(body["prompt"]) + body["max_tokens"] > self.max_model_len:
            raise Refusal(400, f"This model's maximum context length is {self.max_model_len} tokens.")
        self.prompts.append(body["prompt"])
        model = self.adapters.get(body["model"], self.model)
        generator = torch.Generator().manual_seed(body["seed"])
        tokens, logprobs = [], []
        while len(tokens) < body["max_tokens"] and not (tokens and tokens[-1] in body["stop_token_ids"]):
            logits = model(torch.tensor([body["prompt"] + tokens]), use_cache=False, logits_to_keep=1).logits[0, -1]
            if body["temperature"] and body.get("top_k") in (0, -1):
                token = (logits / body["temperature"]).softmax(-1).multinomial(1, generator=generator).item()
            else:
                token = logits.argmax().item()
            tokens.append(token)
            logprobs.append(logits.log_softmax(-1)[token].item())
        return {
            "token_ids": tokens if body.get("return_token_ids") else None,
            "logprobs": None if body.get("logprobs") is None else {"token_logprobs": logprobs},
            "finish_reason": "stop" if tokens[-1] in body["stop_token_ids"] else "length",
        }


class Handler(BaseHTTPRequestHandler):
    def do_GET(self):
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        try:
            status, answer = 200, self.server.answer(self.path, body)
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
    parser.add_argument("--port", type=int)
    parser.add_argument("--max-model-len", type=int)
    parser.add_argument("--enable-lora", action="store_true")
    flags, _ = parser.parse_known_args()
    assert "RANK" not in os.environ, "a server must not inherit its trainer's rank"
    print(f"GPU {os.environ['CUDA_VISIBLE_DEVICES']}", flush=True)
    torch.set_num_threads(1)
    lora = flags.enable_lora and os.environ["VLLM_ALLOW_RUNTIME_LORA_UPDATING"] == "True"
    StandIn(flags.model, flags.port, flags.max_model_len, lora).serve_forever()
