"""An obstore client for a bucket, from its cloud's usual variables and files.

Each process finds its own credentials, so none is ever pickled, logged or stored.
"""

import os
import shutil
from collections.abc import Callable
from dataclasses import dataclass
from datetime import timedelta
from pathlib import Path
from typing import Any
from urllib.parse import urlsplit

from monitor.errors import BucketUnavailable, import_extra

_CLIENT_OPTIONS = {
    "allow_http": True,  # matters only where the user's endpoint says http://
    "connect_timeout": timedelta(seconds=5),
    "read_timeout": timedelta(seconds=20),
    "timeout": timedelta(minutes=5),
}
_NO_RETRIES = {"max_retries": 0}  # `Bucket` retries, so that it can count requests and also retry a body that is cut
_AZURE_CLI_VARIABLES = {
    "AZURE_STORAGE_ACCOUNT": "account_name",
    "AZURE_STORAGE_KEY": "account_key",
    "AZURE_STORAGE_SAS_TOKEN": "sas_key",
    "AZURE_STORAGE_SERVICE_ENDPOINT": "endpoint",
}
_AZURE_CONNECTION_FIELDS = {
    "accountname": "account_name",
    "accountkey": "account_key",
    "sharedaccesssignature": "sas_key",
    "blobendpoint": "endpoint",
}
_AZURE_IDENTITY_VARIABLES = ("AZURE_CLIENT_ID", "AZURE_STORAGE_CLIENT_ID", "AZURE_STORAGE_TOKEN", "IDENTITY_ENDPOINT")


@dataclass(frozen=True, slots=True)
class Client:
    store: Any
    is_signed: bool
    has_identity: bool = True
    """False where only the machine's metadata service, if it has one, can give credentials."""
    is_current: Callable[[], bool] = lambda: True
    """False once its credentials have been renewed."""


def connect(scheme: str, bucket: str, region: str | None = None, unsigned: bool = False) -> Client:
    """Raises BucketUnavailable, or Unsupported without the `cloud` extra."""
    url = f"{scheme}://{bucket}"
    stores = import_extra("obstore.store", "cloud", url)
    try:
        if scheme == "s3":
            return _s3(stores, bucket, region)
        return _gcs(stores, bucket, unsigned) if scheme == "gs" else _azure(stores, bucket, unsigned)
    except (import_extra("obstore.exceptions", "cloud", url).BaseError, OSError, ValueError):
        # The library's message may quote the setting, which may be a secret.
        raise BucketUnavailable(f"{url}: its cloud's credentials or endpoint cannot be used; check them.") from None


def _aws_session(bucket: str) -> Any:
    session = import_extra("botocore.session", "cloud", f"s3://{bucket}").Session()
    if region := os.environ.get("AWS_REGION"):  # the AWS CLI reads it, and botocore does not
        session.set_config_variable("region", region)
    return session


def _s3(stores: Any, bucket: str, region: str | None) -> Client:
    """botocore is what the AWS CLI is built on, so it finds the same profile, role, SSO login and endpoint."""
    session = _aws_session(bucket)
    from botocore.configprovider import ConfiguredEndpointProvider
    from botocore.exceptions import BotoCoreError, ClientError, ProfileNotFound

    def keys() -> Any:
        try:
            found = session.get_credentials()
            return found and found.get_frozen_credentials()
        except (BotoCoreError, ClientError, RuntimeError, ValueError) as error:
            # Other messages may quote the output of a credential process.
            cause = error if isinstance(error, ProfileNotFound) else type(error).__name__
            raise BucketUnavailable(
                f"s3://{bucket}: the AWS credentials cannot be had ({cause}); check that `aws s3 ls` works."
            ) from None

    used, profile = keys(), session.get_scoped_config()
    region = region or session.get_config_variable("region") or "us-east-1"
    config: dict[str, Any] = {"region": region, "skip_signature": not used}
    if endpoint := ConfiguredEndpointProvider(session.full_config, profile, "s3").provide():
        config["endpoint"] = endpoint.rstrip("/")
        if (session.get_config_variable("s3") or {}).get("addressing_style") == "virtual":
            config["endpoint"] = config["endpoint"].replace("://", f"://{bucket}.", 1)
            config["virtual_hosted_style_request"] = True
        _require_web_address(f"s3://{bucket}", endpoint)
    options = dict(_CLIENT_OPTIONS)
    if bundle := session.get_config_variable("ca_bundle"):
        options["root_certificate"] = Path(bundle).expanduser().read_bytes()

    def provide() -> dict[str, Any]:
        secret = {"access_key_id": used.access_key, "secret_access_key": used.secret_key, "token": used.token}
        return secret | {"expires_at": None}

    store = stores.S3Store(
        bucket, config=config, client_options=options, retry_config=_NO_RETRIES, credential_provider=used and provide
    )
    return Client(store, is_signed=bool(used), is_current=lambda: not used or keys() == used)


def region_of(bucket: str) -> str | None:
    """Ask S3 where a bucket is. obstore does not follow its redirect to another region, and the AWS CLI does."""
    from botocore import UNSIGNED
    from botocore.config import Config
    from botocore.exceptions import BotoCoreError, ClientError

    session = _aws_session(bucket)
    try:
        signing = None if session.get_credentials() else UNSIGNED
        config = Config(signature_version=signing, connect_timeout=5, read_timeout=20, retries={"max_attempts": 0})
        answer = session.create_client("s3", config=config).head_bucket(Bucket=bucket)
    except ClientError as error:
        answer = error.response
    except BotoCoreError:
        return None
    region: str | None = answer.get("ResponseMetadata", {}).get("HTTPHeaders", {}).get("x-amz-bucket-region")
    return region


def _gcs(stores: Any, bucket: str, unsigned: bool) -> Client:
    """obstore itself reads GOOGLE_APPLICATION_CREDENTIALS, gcloud's default credentials and the metadata service."""
    config: dict[str, Any] = {}
    if emulator := os.environ.get("STORAGE_EMULATOR_HOST"):
        config["base_url"], unsigned = (emulator if "://" in emulator else f"http://{emulator}").rstrip("/"), True
    if unsigned:
        config["skip_signature"] = True
    named = any(name.startswith(("GOOGLE_APPLICATION_CREDENTIALS", "GOOGLE_SERVICE_ACCOUNT")) for name in os.environ)
    has_identity = named or Path("~/.config/gcloud/application_default_credentials.json").expanduser().exists()
    store = stores.GCSStore(bucket, config=config, client_options=_CLIENT_OPTIONS, retry_config=_NO_RETRIES)
    return Client(store, not unsigned, has_identity)


def _azure(stores: Any, container: str, unsigned: bool) -> Client:
    """The Azure CLI's variables and login. obstore itself reads those of service principals and managed identities."""
    config = azure_settings(dict(os.environ))
    if not (config.get("account_name") or os.environ.get("AZURE_STORAGE_ACCOUNT_NAME")):
        raise BucketUnavailable(f"az://{container}: no storage account is named; set AZURE_STORAGE_ACCOUNT.")
    if "endpoint" in config:
        _require_web_address(f"az://{container}", config["endpoint"])
    has_identity = bool(config.keys() & {"account_key", "sas_key"}) or any(
        map(os.environ.get, (*_AZURE_IDENTITY_VARIABLES, "AZURE_STORAGE_ACCOUNT_KEY", "AZURE_STORAGE_SAS_KEY"))
    )
    login = Path(os.environ.get("AZURE_CONFIG_DIR") or "~/.azure", "azureProfile.json").expanduser()
    if not has_identity and login.exists() and shutil.which("az"):
        config["use_azure_cli"] = has_identity = True
    if unsigned:
        config["skip_signature"] = True
    store = stores.AzureStore(container, config=config, client_options=_CLIENT_OPTIONS, retry_config=_NO_RETRIES)
    return Client(store, not unsigned, has_identity)


def azure_settings(environment: dict[str, str]) -> dict[str, Any]:
    """obstore's settings for the Azure CLI's variables. A connection string goes before the single ones."""
    config = {key: environment[name] for name, key in _AZURE_CLI_VARIABLES.items() if environment.get(name)}
    pairs = (field.partition("=") for field in environment.get("AZURE_STORAGE_CONNECTION_STRING", "").split(";"))
    fields = {name.strip().lower(): value.strip() for name, _, value in pairs}
    config |= {key: fields[name] for name, key in _AZURE_CONNECTION_FIELDS.items() if name in fields}
    if "endpoint" in config:
        config["endpoint"] = config["endpoint"].rstrip("/")
        config.setdefault("account_name", (urlsplit(config["endpoint"]).hostname or "").partition(".")[0])
    elif "endpointsuffix" in fields and "account_name" in config:
        config["endpoint"] = f"https://{config['account_name']}.blob.{fields['endpointsuffix']}"
    return config


def _require_web_address(url: str, endpoint: str) -> None:
    parts = urlsplit(endpoint)
    if parts.scheme not in ("http", "https") or not parts.hostname or " " in endpoint:
        raise BucketUnavailable(f"{url}: its endpoint is no web address; begin it with https:// or http://.")
