// Appends the files that a Node.js process uses to the trace that code_origin.py reads.
const childProcess = require("node:child_process");
const fs = require("node:fs");
const Module = require("node:module");
const path = require("node:path");
const { fileURLToPath } = require("node:url");

const recorded = new Set();
const tracePath = process.env.EVAL_PIPELINE_TRACE;
const descriptor = tracePath && fs.existsSync(tracePath) ? fs.openSync(tracePath, "a") : null;

function writeRecord(kind, value) {
  const record = `${kind} ${value}\0`;
  if (descriptor === null || recorded.has(record)) return;
  recorded.add(record);
  fs.writeSync(descriptor, record);
}

function recordPath(kind, file) {
  const name = String(file).startsWith("file:///") ? fileURLToPath(file) : file;
  if (typeof name === "string") writeRecord(kind, path.resolve(name));
}

function observeCalls(owner, names, observe) {
  for (const name of names.filter((each) => owner[each])) {
    owner[name] = new Proxy(owner[name], {
      apply(target, self, args) {
        observe(...args);
        return Reflect.apply(target, self, args);
      },
    });
  }
}

const readers = ["readFile", "open", "stat", "access", "exists", "readdir", "createReadStream"];
const recordData = (file) => recordPath("data", file);
observeCalls(fs, [...readers, ...readers.map((name) => `${name}Sync`)], recordData);
observeCalls(fs.promises, readers, recordData);
observeCalls(process, ["loadEnvFile"], (file) => recordData(file ?? ".env"));
observeCalls(process, ["dlopen"], (_module, file) => recordPath("code", file));
observeCalls(
  childProcess,
  ["spawn", "spawnSync", "exec", "execSync", "execFile", "execFileSync", "fork"],
  (command, args) => writeRecord("command", [command, ...(Array.isArray(args) ? args : [])].join(" ")),
);
Module.syncBuiltinESMExports();
// Before Node.js 22.15 there is no such hook, and modules are recorded as the files that fs reads.
Module.registerHooks?.({
  load(url, context, nextLoad) {
    if (url.startsWith("file:")) recordPath("code", url);
    return nextLoad(url, context);
  },
});
