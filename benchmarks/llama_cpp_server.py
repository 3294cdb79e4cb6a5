"""llama.cpp's server on the loopback address, with the weights of a Llama-family model."""

import json
import socket
import subprocess
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from multiprocessing.util import Finalize

import gguf
import httpx
import torch

from tracetune.model.tokens import shared_length


class LlamaServer:
    """It has a slot for each prompt, and ends with this process."""

    def __init__(self, model, slots, context):
        self.folder = tempfile.TemporaryDirectory()
        write_gguf(model, path := f"{self.folder.name}/model.gguf")
        with socket.create_server(("127.0.0.1", 0)) as probe:
            port = probe.getsockname()[1]
        flags = ["--model", path, "--host", "127.0.0.1", "--port", port, "--parallel", slots]
        flags += ["--ctx-size", slots * context, "--threads", torch.get_num_threads()]
        flags += ["--slot-save-path", self.folder.name, "--cache-ram", 0, "--log-disable"]
        flags += ["--flash-attn", "on"]
        process = subprocess.Popen(["llama-server", *map(str, flags)], stderr=subprocess.DEVNULL)
        Finalize(None, process.terminate, exitpriority=1)
        self.client = httpx.Client(base_url=f"http://127.0.0.1:{port}", timeout=600)
        for _ in range(600):
            with suppress(httpx.ConnectError):
                if process.poll() is not None or self.client.get("/health").is_success:
                    break
            time.sleep(0.2)

    def complete(self, prompts, lengths):
        """The prefix is computed in one slot, and restored to the others."""
        prefix = prompts[0][: shared_length(*prompts)]
        self._post("/completion", prompt=prefix, n_predict=0, id_slot=0, cache_prompt=False)
        self._post("/slots/0?action=save", filename="prefix")
        for slot in range(1, len(prompts)):
            self._post(f"/slots/{slot}?action=restore", filename="prefix")

        def reply(slot):
            own = {"prompt": prompts[slot], "n_predict": lengths[slot], "id_slot": slot}
            greedy = {"samplers": ["top_k"], "top_k": 1}
            return self._post("/completion", **own, **greedy, return_tokens=True)["tokens"]

        with ThreadPoolExecutor(len(prompts)) as pool:
            return list(pool.map(reply, range(len(prompts))))

    def _post(self, path, **body):
        return self.client.post(path, json=body).raise_for_status().json()


def write_gguf(model, path):
    config, anatomy = model.network.config, model.anatomy
    writer = gguf.GGUFWriter(path, "llama")
    writer.add_block_count(anatomy.layers)
    writer.add_context_length(anatomy.context)
    writer.add_embedding_length(anatomy.width)
    writer.add_feed_forward_length(config.intermediate_size)
    writer.add_head_count(anatomy.heads)
    writer.add_head_count_kv(anatomy.kv_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)
    writer.add_rope_freq_base(config.rope_parameters["rope_theta"])

    bpe = json.loads(model.tokenizer.backend_tokenizer.to_str())["model"]
    writer.add_tokenizer_model("gpt2")
    writer.add_token_list(model.tokenizer.convert_ids_to_tokens(range(config.vocab_size)))
    writer.add_token_merges(list(map(" ".join, bpe["merges"])))
    writer.add_eos_token_id(model.tokenizer.eos_token_id)

    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, anatomy.layers)
    for name, weight in model.network.named_parameters():
        if name.endswith(("q_proj.weight", "k_proj.weight")):  # it rotates neighbouring dimensions
            weight = weight.unflatten(0, (-1, 2, anatomy.head_width // 2)).transpose(1, 2)
            weight = weight.flatten(0, 2)
        own = names.get_name(name, try_suffixes=[".weight"])
        if weight.ndim == 2 and weight.dtype == torch.bfloat16:
            raw = weight.cpu().view(torch.uint8).numpy()
            writer.add_tensor(own, raw, raw_dtype=gguf.GGMLQuantizationType.BF16)
        else:
            writer.add_tensor(own, weight.float().cpu().numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
