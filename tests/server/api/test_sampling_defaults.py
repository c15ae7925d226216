"""`--sampling-defaults`, on routers in front of one worker."""

import json
import shutil

import pytest

from kvbaton.text.sampling_defaults import read_sampling_defaults
from tests.server.api.routers import start_router

RECOMMENDED = {"temperature": 1.6, "top_p": 0.8, "top_k": 30, "min_p": 0.1, "repetition_penalty": 1.4}
OPENAI = {"temperature": 1, "top_p": 1, "top_k": 0, "min_p": 0, "repetition_penalty": 1}
ROUTES = {
    "/v1/completions": {"prompt": "Hi"},
    "/v1/chat/completions": {"messages": [{"role": "user", "content": "Hi"}]},
}


def test_the_models_settings_fill_only_what_a_request_leaves_out(deploy, checkpoints, tmp_path):
    shutil.copytree(checkpoints["deepseek"], tmp_path, dirs_exist_ok=True)
    (tmp_path / "generation_config.json").write_text(json.dumps(RECOMMENDED | {"do_sample": True}))
    filling = deploy(prefill=(), model_path=tmp_path)
    assert filling.router.log().count("requests default to temperature 1.6, top_p 0.8") == 1
    plain = start_router(filling, sampling_defaults="openai")

    for path, prompt in ROUTES.items():

        def tokens(server, path=path, prompt=prompt, **settings):
            request = prompt | settings | {"seed": 1, "max_tokens": 60, "ignore_eos": True, "return_token_ids": True}
            return server.complete(request, path)["choices"][0]["token_ids"]

        assert tokens(filling) == tokens(filling, top_p=None) == tokens(plain, **RECOMMENDED)
        assert tokens(plain) == tokens(filling, **OPENAI) != tokens(filling)
        assert tokens(filling, temperature=1) == tokens(plain, **RECOMMENDED | {"temperature": 1}) != tokens(filling)


@pytest.mark.parametrize("settings", [{"top_p": 95}, {"temperature": "0.6"}, {"top_k": 0.5}, {"min_p": float("nan")}])
def test_a_bad_setting_is_refused_by_name_only_if_it_would_be_used(settings):
    files = {"generation_config.json": json.dumps(settings).encode()}
    assert read_sampling_defaults(files, "openai") == {}
    with pytest.raises(ValueError, match=f"generation_config.json's {min(settings)} of"):
        read_sampling_defaults(files, "model")
