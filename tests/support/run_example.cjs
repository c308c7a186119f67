// Test the bundle in the working folder as its README says, from its plain files alone.
const fs = require("fs");
const ort = require("onnxruntime-web");

const ARRAYS = { float32: Float32Array, int64: BigInt64Array, int32: Int32Array };

function values(entry) {
  return new ARRAYS[entry.dtype](Uint8Array.from(fs.readFileSync(entry.file)).buffer);
}

function snrDb(expected, got) {
  let [signal, error] = [0, 0];
  expected.forEach((value, i) => {
    signal += value ** 2;
    error += (value - got[Math.floor((i * got.length) / expected.length)]) ** 2;
  });
  return 10 * Math.log10(signal / error);
}

async function main() {
  const example = JSON.parse(fs.readFileSync("example/graph.json", "utf8"));
  ort.env.wasm.numThreads = 1;
  const session = await ort.InferenceSession.create(fs.readFileSync(example.graph));
  const feed = example.inputs.map((x) => [x.name, new ort.Tensor(x.dtype, values(x), x.shape)]);
  const outputs = await session.run(Object.fromEntries(feed));
  for (const entry of example.outputs) {
    const got = outputs[entry.name];
    const hasItsShape = String(got.dims) === String(entry.shape);
    const isRight = hasItsShape && snrDb(values(entry), got.data) >= example.min_snr_db;
    console.log(entry.name, isRight ? "right" : "wrong");
  }
}

main();
