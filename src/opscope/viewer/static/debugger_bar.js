// The toolbar that controls a job under `opscope debug --view`.
import { sendDebuggerCommand } from "opscope/api.js";
import { renderItemLink } from "opscope/components.js";
import { createElement, flattenChildren, renderError } from "opscope/dom.js";

const STOP_MESSAGES = { start: "Stopped before the program starts", end: "The program has ended" };
const outputElement = createElement("div.wrap", { role: "status" });

function renderStatus(stop, rank) {
  if (!stop) return "Running…";
  const stepMessage = `Stopped ${stop.reason === "step" ? "after" : "in"} step ${stop.step}`;
  const message = STOP_MESSAGES[stop.reason] ?? stepMessage;
  return [
    message,
    stop.op !== null && [", at ", renderItemLink("operator", { id: stop.op, rank }, `operator ${stop.op}`)],
  ];
}

/** Return the toolbar's elements. `onCommandSent(hasEnded)` is called when the server has accepted a command. */
export function renderDebuggerBar({ stop, rules }, rank, onCommandSent) {
  const sendCommand = (name, text) =>
    sendDebuggerCommand(name, text).then(
      (reply) => {
        outputElement.textContent = reply.said.join("\n");
        if (name === "quit")
          document.getElementById("debugger").replaceChildren(createElement("b", {}, "The debugger has ended."));
        onCommandSent(name === "quit");
      },
      (error) => outputElement.replaceChildren(renderError(error)),
    );
  const canRun = stop && stop.reason !== "end";
  const createButton = (name, label, isEnabled = canRun) =>
    createElement("button", { disabled: !isEnabled, "data-focus-key": name, onclick: () => sendCommand(name) }, label);
  const createEnterHandler =
    (name) =>
    async ({ key, target }) => {
      if (key !== "Enter") return;
      await sendCommand(name, target.value);
      // The toolbar may have been re-rendered during the request, which replaces `target`.
      const currentInput = document.querySelector(`#debugger [data-focus-key=${name}]`);
      if (currentInput && !outputElement.querySelector(".error-message")) currentInput.value = "";
    };
  const createInput = (name, label, placeholder, isEnabled) =>
    createElement("input", {
      "aria-label": label,
      placeholder,
      disabled: !isEnabled,
      "data-focus-key": name,
      size: placeholder.length - 2,
      onkeydown: createEnterHandler(name),
    });
  const createRemoveButton = (rule, index) =>
    createElement(
      "button",
      { disabled: !stop, "aria-label": `Remove ${rule}`, onclick: () => sendCommand("unwatch", index + 1) },
      "×",
    );
  return flattenChildren([
    createElement(
      "div.toolbar",
      {},
      createElement("b", { id: "stop" }, renderStatus(stop, rank)),
      createElement("span.align-end"),
      createButton("next", "Next operator"),
      createButton("step", "Next step"),
      stop ? createButton("continue", "Continue") : createButton("pause", "Pause", true),
      createInput("until", "Run until", "Run until: id, module or type", canRun),
      createButton("quit", "Quit", stop),
    ),
    createElement(
      "div.toolbar",
      {},
      createInput("watch", "Add a watchpoint", "Add a watchpoint: max > 1e4 in blocks.*", stop),
      rules.map((rule, index) => createElement("span.rule.mono", {}, rule, createRemoveButton(rule, index))),
      rules.length > 0 && createButton("recheck", "Recheck", stop),
    ),
    stop?.hit && createElement("p.danger.wrap", {}, stop.hit),
    stop?.missed && createElement("p", {}, `No operator matched ${stop.missed}.`),
    outputElement,
  ]);
}
