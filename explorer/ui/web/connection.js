// Messages to the kernel with their answers, and what is known of a kernel that gives none.

const PATIENCE = 1000; // Milliseconds without an answer before the user is told.
const TICK = 250;
const FIRST_RETRY = 8; // Ticks. Each later one waits twice as long.

// Calls `onChange` when `waiting` or `trouble` changes. Each of a model's views has a connection.
export function connect(model, onChange) {
  const prefix = `${Math.random()}:`; // Every view hears every answer.
  const first = kernelOf(model);
  let [sent, ticks, isGone] = [0, 0, false];

  const connection = {
    waiting: [], // The messages that have no answer yet, oldest first.
    trouble: null, // "busy", "silent", "offline" or "gone".

    // Resolves to the answer, or to `{lost: true}`.
    ask: (action, details = {}) =>
      new Promise((resolve) => {
        const id = prefix + sent++;
        connection.waiting.push({ id, action, details, resolve, since: performance.now() });
        try {
          model.send({ id, action, ...details });
        } catch {
          isGone = true; // JupyterLab refuses to send to a kernel that it knows to be dead.
        }
      }),

    close() {
      clearInterval(timer);
      model.off("msg:custom", onAnswer);
      model.off("comm_live_update", onDisconnect);
    },
  };

  // The kernel answers in order, so any message before this one was lost.
  function onAnswer(answer, buffers) {
    const place = connection.waiting.findIndex(({ id }) => id === answer.id);
    if (place < 0) return;
    for (const { id, resolve } of connection.waiting.splice(0, place + 1))
      resolve(id === answer.id ? { ...answer, buffers } : { lost: true });
    connection.trouble = diagnosis();
    onChange();
  }

  function onDisconnect() {
    isGone = true;
  }

  function diagnosis() {
    const kernel = kernelOf(model);
    const hasEnded = ["dead", "restarting", "autorestarting"].includes(kernel?.status);
    isGone ||= hasEnded || (Boolean(first) && kernel !== first);
    if (isGone) return "gone";
    const [oldest] = connection.waiting;
    if (!oldest || performance.now() - oldest.since < PATIENCE) return null;
    if (kernel && kernel.connectionStatus !== "connected") return "offline";
    return kernel?.status === "busy" ? "busy" : "silent";
  }

  const timer = setInterval(() => {
    const before = connection.trouble;
    connection.trouble = diagnosis();
    if (isGone) for (const { resolve } of connection.waiting.splice(0)) resolve({ lost: true });
    if (connection.trouble !== before) onChange();
    // A message, its answer or a result may have been lost. Asking for the state settles it.
    const isSilent = connection.trouble === "silent";
    const isAtWork =
      ["estimate", "partial"].some((key) => key in model.get("rerun")) || model.get("task").running;
    ticks = isSilent || (isAtWork && !isGone) ? ticks + 1 : 0;
    if (ticks < FIRST_RETRY || !Number.isInteger(Math.log2(ticks / FIRST_RETRY))) return;
    if (isSilent) connection.ask("sync");
    else sync(model);
  }, TICK);

  model.on("msg:custom", onAnswer);
  model.on("comm_live_update", onDisconnect); // It never comes back to life.
  return connection;
}

// Asks for the whole state, and waits for no answer.
function sync(model) {
  model.send({ id: null, action: "sync" });
}

// Only JupyterLab and Notebook 7 show a widget its kernel. After a shutdown there is none.
function kernelOf(model) {
  const manager = model.widget_manager; // That of ipywidgets 7 has no `kernel` of its own.
  return manager?.kernel ?? manager?.context?.sessionContext?.session?.kernel;
}

// If our module takes over two seconds to load, anywidget logs "Failed to initialize model" and
// from then on drops all that the kernel sends. The class that it extends has no such limit.
export async function keepListening(model) {
  sync(model); // The state may have moved on since the page asked for it.
  const widget = await model.widget_manager?.get_model?.(model.get("own_id"));
  try {
    await widget?._handle_comm_msg?.({ content: { data: {} } });
  } catch {
    const base = Object.getPrototypeOf(Object.getPrototypeOf(widget));
    widget.comm?.on_msg(base._handle_comm_msg.bind(widget));
    sync(model);
  }
}
