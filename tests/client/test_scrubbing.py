"""Secrets are taken out of commands, and nothing else is."""

import shlex

import pytest

from rollyard.provenance import command_line, is_secret_name, scrub


@pytest.mark.parametrize(
    ("typed", "recorded"),
    [
        ("--token s3 --lr 1", "--token *** --lr 1"),
        ("--api_keys s3 --hf-tokens s3 --obs-keys pixels", "--api_keys *** --hf-tokens *** --obs-keys pixels"),
        ("--api-key=s3 -password -s3", "--api-key=*** -password ***"),
        ("wandb.key=s3 ++db.password='s3 and more' +hfToken=s3", "wandb.key=*** ++db.password=*** +hfToken=***"),
        ("--openai-key s3 --aws_secret_access_key s3", "--openai-key *** --aws_secret_access_key ***"),
        ("--db postgres://me:s3/x@s3@host:5432/db", "--db postgres://***@host:5432/db"),
        ("https://s3@github.com/lab/a.git redis://:s3@host", "https://***@github.com/lab/a.git redis://***@host"),
        (
            "'https://h/x?max_tokens=5&token=s3&X-Amz-Signature=s3'",
            "'https://h/x?max_tokens=5&token=***&X-Amz-Signature=***'",
        ),
        (f"ry_{'s3-' * 14}x --from=hf_{'s3' * 17} a,ghp_{'s3' * 18}", "*** --from=*** a,***"),
        ("""--set '{"api_key": "s3 s3", "lr": 1}'""", """--set '{"api_key": "***", "lr": 1}'"""),
        ("-c 'train --token s3 --lr 1' --env=API_KEY=s3", "-c 'train --token *** --lr 1' --env=API_KEY=***"),
        ("-H 'Authorization: Bearer s3' 'logger={key: s3}'", "-H 'Authorization: Bearer ***' 'logger={key: ***'"),
        ("--login from-a-variable x/from-a-variable/y", "--login *** x/***/y"),
    ],
)
def test_a_secret_is_hidden(typed, recorded, monkeypatch):
    monkeypatch.setenv("WANDB_API_KEY", "from-a-variable")
    assert command_line(shlex.split(typed)) == recorded


@pytest.mark.parametrize(
    "typed",
    [
        "--max-tokens 5 --tokenizer x --eos-token 2 --num_tokens=3 --author me --keyframes 4",
        "unnorm_key=bridge --obs-key pixels --success_key done --low-pass 0.5",
        "--no-auth data.hdf5 --auth --lr 1 use_auth=true --token-file /run/token",
        "git@github.com:lab/a.git ssh://git@host/a.git http://host:8000/runs/gru@30 gru@30 'a b' task-" + "x" * 30,
        "/somewhere/deep/train.py",
    ],
)
def test_an_ordinary_argument_stays(typed, monkeypatch):
    for name in ("PWD", "OLDPWD"):
        monkeypatch.setenv(name, "/somewhere/deep")
    assert command_line(shlex.split(typed)) == typed


def test_a_diff_keeps_its_code_and_loses_its_secrets():
    code = "+key, subkey = split(key)\n+token = tokens[0]\n"
    secrets = '+wandb.login(key="s3")\n+os.environ["HF_TOKEN"] = \'s3\'\n+PASSWORD=s3\n'
    assert scrub(code + secrets) == code + secrets.replace("s3", "***")
    assert is_secret_name("wandb.api_key") and not is_secret_name("model.pad_token")
