"""Calls made as a vllm_backend client makes them: plain tritonclient and HTTP, with none of our client."""

import contextlib
import http.client
import json
import queue

import numpy as np
import tritonclient.grpc as grpcclient
import tritonclient.http as httpclient
from tritonclient.utils import InferenceServerException, np_to_triton_dtype

TIMEOUT_SECONDS = 240


def tensors(module, inputs):
    """A dict, or a list of dicts, is sent as its JSON."""
    built = []
    for name, value in inputs.items():
        if isinstance(value, dict) or name == "messages":
            value = value if isinstance(value, str | bytes) else json.dumps(value)
        elements = value if isinstance(value, list) else [value]
        dtype = np.int32 if name == "input_ids" else bool if isinstance(value, bool) else object
        array = np.array(elements, dtype=dtype)
        built.append(module.InferInput(name, array.shape, np_to_triton_dtype(array.dtype)))
        built[-1].set_data_from_numpy(array)
    return built


def outputs_of(result):
    """Each output as a list, with strings decoded strictly."""
    response = result.get_response()
    outputs = response["outputs"] if isinstance(response, dict) else response.outputs
    names = [output["name"] if isinstance(output, dict) else output.name for output in outputs]
    return {
        name: [item.decode() if isinstance(item, bytes) else item for item in result.as_numpy(name).tolist()]
        for name in names
    }


class Stream:
    """One request on a gRPC stream of its own. Iterating gives responses up to FINAL, or raises the error."""

    def __init__(self, server, model="llm", *, parameters=None, outputs=None, **inputs):
        self._received = queue.SimpleQueue()
        self._client = grpcclient.InferenceServerClient(server.grpc_url)
        self._client.start_stream(lambda result, error: self._received.put((result, error)))
        self._client.async_stream_infer(
            model,
            tensors(grpcclient, inputs),
            outputs=outputs and [grpcclient.InferRequestedOutput(name) for name in outputs],
            parameters=parameters,
            enable_empty_final_response=True,  # so that an empty trailer would be seen
        )
        self._finished = False

    def __iter__(self):
        return self

    def __next__(self):
        if self._finished:
            raise StopIteration
        result, error = self._received.get(timeout=TIMEOUT_SECONDS)
        if error is not None:
            self._finished = True
            raise error
        self._finished = result.get_response().parameters["triton_final_response"].bool_param
        return outputs_of(result)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.cancel()

    def cancel(self):
        # Triton 2.51 may never unload a model after a cancellation that crossed a final response.
        self._client.stop_stream(cancel_requests=not self._finished)
        self._client.close()


def responses(server, model="llm", **inputs):
    with Stream(server, model, **inputs) as stream:
        return list(stream)


def text_of(stream, sample=0):
    return "".join(response["text_output"][sample] for response in stream)


def stream_error(server, model="llm", **inputs):
    try:
        answered = responses(server, model, **inputs)
    except InferenceServerException as error:
        return error.message()
    raise AssertionError(f"not refused: {answered}")


def unary_error(server, **inputs):
    """The HTTP status and the message. `/generate` will not do: Triton answers 400 to every error there."""
    with httpclient.InferenceServerClient(server.http_url, network_timeout=TIMEOUT_SECONDS) as client:
        try:
            answered = client.infer("llm_unary", tensors(httpclient, inputs))
        except InferenceServerException as error:
            return int(error.status()), error.message()
    raise AssertionError(f"not refused: {outputs_of(answered)}")


def open_post(server, path, body):
    """The request is sent, and the connection is left for the caller to read or drop."""
    connection = http.client.HTTPConnection(server.http_url, timeout=TIMEOUT_SECONDS)
    connection.request("POST", f"/v2/{path}", body if isinstance(body, bytes) else json.dumps(body))
    return connection


def post(server, path, body):
    with contextlib.closing(open_post(server, path, body)) as connection:
        response = connection.getresponse()
        return response.status, response.read().decode()


def generate(server, model="llm", **body):
    """The status and the JSON of a call to `/generate`."""
    if isinstance(body.get("sampling_parameters"), dict):
        body["sampling_parameters"] = json.dumps(body["sampling_parameters"])
    status, text = post(server, f"models/{model}/generate", body)
    return status, json.loads(text)


def events_of(text):
    return [json.loads(line.removeprefix("data: ")) for line in text.split("\n") if line.startswith("data: ")]
