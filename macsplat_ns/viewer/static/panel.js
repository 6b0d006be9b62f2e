// The panel that holds the two tools, and saving through the server.

function startEditing(stage) {
  const cropTool = new CropTool(stage), tools = { crop: cropTool, path: new PathTool(stage, cropTool) };
  function open(chosen) {
    for (const [name, tool] of Object.entries(tools)) {
      $(`${name}-panel`).hidden = name !== chosen;
      $(`open-${name}`).setAttribute("aria-pressed", name === chosen);
      tool.show(name === chosen);
    }
    $("panel").hidden = !chosen;
    $("saved").hidden = $("hint").hidden = true;
  }
  for (const name in tools) $(`open-${name}`).onclick = () => open($(`${name}-panel`).hidden ? name : null);
  addEventListener("keydown", (event) => event.key === "Escape" && !$("help").open && open(null));

  const hex = (value) => Math.round(255 * clamp(value, 0, 1)).toString(16).padStart(2, "0");
  $("background").value = `#${stage.background.map(hex).join("")}`;
  $("background").oninput = () => {
    stage.background = $("background").value.match(/\w\w/g).map((digits) => parseInt(digits, 16) / 255);
    stage.redraw();
  };
  $("copy").onclick = () => {
    getSelection().selectAllChildren($("command"));
    navigator.clipboard.writeText($("command").textContent).then(() => ($("copy").textContent = "Copied"), () => {});
  };
}

async function save(address, contents, pressed) {
  pressed.disabled = true;
  const { message, command } = await ask(address, { method: "POST", body: JSON.stringify(contents) })
    .then((answer) => answer.json())
    .catch((error) => error);
  pressed.disabled = $("saved").hidden = false;
  $("saved").classList.toggle("failed", !command);
  $("outcome").textContent = message;
  $("command").textContent = command ?? "";
  $("copy").textContent = "Copy";
  $("saved").scrollIntoView({ block: "nearest" });
}
