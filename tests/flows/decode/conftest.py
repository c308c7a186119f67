import pytest

from support import decoders


@pytest.fixture(scope="session")
def chat_model(tmp_path_factory):
    return decoders.save_chat_model(tmp_path_factory.mktemp("chat") / "tiny-chat")


@pytest.fixture(scope="session")
def reference(chat_model, tmp_path_factory):
    return decoders.record(chat_model, tmp_path_factory.mktemp("reference"))


@pytest.fixture(scope="session")
def exported(chat_model, tmp_path_factory):
    made = {}

    def graph(runtime, precision):
        if (runtime, precision) not in made:
            root = tmp_path_factory.mktemp(runtime)
            made[runtime, precision] = decoders.export(chat_model, runtime, precision, root)
        return made[runtime, precision]

    return graph


@pytest.fixture(scope="session")
def known_reference(public_data, tmp_path_factory):
    model = public_data("data/litert/tiny_row/model")
    return decoders.record(model, tmp_path_factory.mktemp("known"))
