// A stand-in for the Host Compute Service, under the real hcsshim. A compute
// system is a named job object that runs real processes, with no isolation.
// It is installed as vmcompute.dll and as computenetwork.dll.
//
// It talks to the tests through files:
//   C:\standin\ID.system, ID.process   the latest documents that it was given
//   C:\standin\ID.fault                "CALL CODE DELAY": that call returns CODE (hex), and kills
//                                      with exit code 42 after DELAY ms, or never if that is -1
//   SCRATCH\active, SCRATCH\prepared   exist while the layer is in that state

#include <windows.h>
#include <objbase.h>
#include <stdio.h>
#include <wchar.h>

#define API __declspec(dllexport) HRESULT WINAPI

#define NO_SUCH_SYSTEM ((HRESULT)0xC037010E)
#define ALREADY_EXISTS ((HRESULT)0xC037010F)
#define ALREADY_STOPPED ((HRESULT)0xC0370110)
#define PENDING ((HRESULT)0xC0370103)

enum { SYSTEM_EXITED = 1, START_COMPLETED = 3, PAUSE_COMPLETED = 4, RESUME_COMPLETED = 5, PROCESS_EXITED = 0x10000 };
enum { TERMINATED = 1067, FAULT_EXIT = 42, TEXT = 8192, MAX_PIDS = 128, SHUTDOWN_MS = 60000 };

typedef void(WINAPI *notify_t)(DWORD kind, void *context, HRESULT status, const WCHAR *data);

// A handle to a system, or to a process in one.
typedef struct {
	WCHAR id[MAX_PATH];
	WCHAR owner[MAX_PATH]; // names a system's objects, for an id is used again
	HANDLE object; // the job or the process
	HANDLE ended;  // a system's event, or the process again
	DWORD kind;    // what its end is told as
	notify_t notify;
	void *context;
	HANDLE watcher, cancel;
} ref_t;

typedef struct {
	DWORD pid, reserved;
	HANDLE streams[3];
} process_info_t;

static HRESULT last_error(void) { return HRESULT_FROM_WIN32(GetLastError()); }

static HRESULT answer(WCHAR **out, const WCHAR *format, ...)
{
	va_list args;
	va_start(args, format);
	*out = CoTaskMemAlloc(TEXT * sizeof(WCHAR));
	vswprintf(*out, TEXT, format, args);
	va_end(args);
	return S_OK;
}

// Reads the JSON string that begins at its quote, and returns what follows it.
static const WCHAR *read_string(const WCHAR *at, WCHAR *out)
{
	for (at++; *at != '"'; at++) {
		unsigned letter = *at;
		if (letter == '\\' && (letter = *++at) == 'u') {
			swscanf(at + 1, L"%4x", &letter);
			at += 4;
		}
		*out++ = letter;
	}
	*out = 0;
	return at + 1;
}

// Reads the first string after a key, or returns NULL.
static WCHAR *field(const WCHAR *json, const WCHAR *key, WCHAR *out)
{
	const WCHAR *at = wcsstr(json, key);
	if (!at)
		return NULL;
	read_string(wcschr(at + wcslen(key), '"'), out);
	return out;
}

static FILE *open_note(const WCHAR *id, const WCHAR *kind, const WCHAR *mode)
{
	WCHAR path[2 * MAX_PATH];
	swprintf(path, ARRAYSIZE(path), L"C:\\standin\\%ls.%ls", id, kind);
	return _wfopen(path, mode);
}

static void note(const WCHAR *id, const WCHAR *kind, const WCHAR *document)
{
	FILE *file = open_note(id, kind, L"w");
	fprintf(file, "%ls", document);
	fclose(file);
}

static BOOL read_note(const WCHAR *id, const WCHAR *kind, char text[TEXT])
{
	FILE *file = open_note(id, kind, L"r");
	if (!file)
		return FALSE;
	text[fread(text, 1, TEXT - 1, file)] = 0;
	fclose(file);
	return TRUE;
}

static HANDLE copy(HANDLE original)
{
	HANDLE self = GetCurrentProcess(), result = NULL;
	DuplicateHandle(self, original, self, &result, 0, FALSE, DUPLICATE_SAME_ACCESS);
	return result;
}

static ref_t *new_handle(const WCHAR *id, HANDLE object, HANDLE ended, DWORD kind)
{
	ref_t *h = calloc(1, sizeof *h);
	*h = (ref_t){.object = object, .ended = ended, .kind = kind};
	wcscpy(h->id, id);
	return h;
}

static HRESULT close_handle(ref_t *h)
{
	CloseHandle(h->object);
	CloseHandle(h->ended);
	free(h);
	return S_OK;
}

static BOOL has_ended(ref_t *h) { return WaitForSingleObject(h->ended, 0) == WAIT_OBJECT_0; }

static DWORD list_pids(ref_t *system, ULONG_PTR pids[MAX_PIDS])
{
	struct {
		DWORD assigned, listed;
		ULONG_PTR pids[MAX_PIDS];
	} list = {0};
	QueryInformationJobObject(system->object, JobObjectBasicProcessIdList, &list, sizeof list, NULL);
	memcpy(pids, list.pids, sizeof list.pids);
	return list.listed;
}

static void each_process(ref_t *system, LONG(WINAPI *visit)(HANDLE))
{
	ULONG_PTR pids[MAX_PIDS];
	for (DWORD i = list_pids(system, pids); i-- > 0;) {
		HANDLE process = OpenProcess(PROCESS_ALL_ACCESS, FALSE, pids[i]);
		visit(process);
		CloseHandle(process);
	}
}

static void *function(const char *library, const char *name) { return GetProcAddress(GetModuleHandleA(library), name); }

// Kills happen after their call has returned, as the service's do.

typedef struct {
	ref_t *target;
	DWORD delay, grace, code;
} kill_t;

static DWORD WINAPI run_kill(void *argument)
{
	kill_t *kill = argument;
	ref_t *h = kill->target;
	ULONG_PTR pids[MAX_PIDS];
	Sleep(kill->delay);
	if (h->kind == PROCESS_EXITED) {
		TerminateProcess(h->object, kill->code);
	} else {
		for (ULONGLONG until = GetTickCount64() + kill->grace; list_pids(h, pids) > 0; Sleep(5))
			if (GetTickCount64() >= until)
				TerminateJobObject(h->object, kill->code);
		note(h->owner, L"stopped", L"");
		SetEvent(h->ended);
	}
	close_handle(h);
	free(kill);
	return 0;
}

static void kill_later(ref_t *h, DWORD delay, DWORD grace, DWORD code)
{
	kill_t *kill = malloc(sizeof *kill);
	*kill = (kill_t){new_handle(h->id, copy(h->object), copy(h->ended), h->kind), delay, grace, code};
	wcscpy(kill->target->owner, h->owner);
	CloseHandle(CreateThread(NULL, 0, run_kill, kill, 0, NULL));
}

static BOOL faulty(ref_t *h, const char *call, HRESULT *code)
{
	char text[TEXT], name[64];
	int delay;
	if (!read_note(h->id, L"fault", text) || sscanf(text, "%63s %lx %d", name, (ULONG *)code, &delay) != 3 || strcmp(name, call))
		return FALSE;
	if (delay >= 0)
		kill_later(h, delay, 0, FAULT_EXIT);
	return TRUE;
}

#define UNLESS_FAULTY(h) \
	HRESULT fault; \
	if (faulty(h, __func__, &fault)) \
		return fault

// Notifications

static DWORD WINAPI watch(void *argument)
{
	ref_t *h = argument;
	if (WaitForMultipleObjects(2, (HANDLE[]){h->cancel, h->ended}, FALSE, INFINITE) == WAIT_OBJECT_0 + 1)
		h->notify(h->kind, h->context, S_OK, NULL);
	return 0;
}

API HcsRegisterProcessCallback(ref_t *h, notify_t notify, void *context, ref_t **registration)
{
	h->notify = notify;
	h->context = context;
	h->cancel = CreateEventW(NULL, TRUE, FALSE, NULL);
	h->watcher = CreateThread(NULL, 0, watch, h, 0, NULL);
	*registration = h;
	return S_OK;
}

API HcsUnregisterProcessCallback(ref_t *h)
{
	SetEvent(h->cancel);
	WaitForSingleObject(h->watcher, INFINITE);
	CloseHandle(h->watcher);
	CloseHandle(h->cancel);
	return S_OK;
}

API HcsRegisterComputeSystemCallback(ref_t *h, notify_t notify, void *context, ref_t **registration)
{
	return HcsRegisterProcessCallback(h, notify, context, registration);
}

API HcsUnregisterComputeSystemCallback(ref_t *h) { return HcsUnregisterProcessCallback(h); }

static HRESULT complete(ref_t *h, DWORD kind)
{
	h->notify(kind, h->context, S_OK, NULL);
	return PENDING;
}

// Compute systems

static ref_t *open_system(const WCHAR *id, BOOL create)
{
	char text[TEXT];
	WCHAR document[TEXT], owner[MAX_PATH], event[2 * MAX_PATH];
	if (!read_note(id, L"system", text) || !MultiByteToWideChar(CP_ACP, 0, text, -1, document, TEXT) ||
	    !field(document, L"\"Owner\"", owner) || read_note(owner, L"stopped", text))
		return NULL;
	HANDLE job = create ? CreateJobObjectW(NULL, owner) : OpenJobObjectW(JOB_OBJECT_ALL_ACCESS, FALSE, owner);
	if (!job)
		return NULL;
	swprintf(event, ARRAYSIZE(event), L"%ls-stopped", owner);
	ref_t *system = new_handle(id, job, CreateEventW(NULL, TRUE, FALSE, event), SYSTEM_EXITED);
	wcscpy(system->owner, owner);
	return system;
}

// Reports whether a system of that id is running, for that owner if one is given.
static BOOL is_running(const WCHAR *id, const WCHAR *owner)
{
	ref_t *system = open_system(id, FALSE);
	if (!system)
		return FALSE;
	BOOL matches = !owner || wcscmp(owner, system->owner) == 0;
	close_handle(system);
	return matches;
}

API HcsCreateComputeSystem(const WCHAR *id, const WCHAR *document, HANDLE identity, ref_t **system, WCHAR **result)
{
	if (is_running(id, NULL))
		return ALREADY_EXISTS;
	note(id, L"system", document);
	*system = open_system(id, TRUE);
	if (wcsstr(document, L"\"TerminateOnLastHandleClosed\":true")) {
		JOBOBJECT_EXTENDED_LIMIT_INFORMATION limits = {.BasicLimitInformation.LimitFlags = JOB_OBJECT_LIMIT_KILL_ON_JOB_CLOSE};
		SetInformationJobObject((*system)->object, JobObjectExtendedLimitInformation, &limits, sizeof limits);
	}
	return S_OK;
}

API HcsOpenComputeSystem(const WCHAR *id, ref_t **system, WCHAR **result)
{
	return (*system = open_system(id, FALSE)) ? S_OK : NO_SUCH_SYSTEM;
}

API HcsEnumerateComputeSystems(const WCHAR *query, WCHAR **systems, WCHAR **result)
{
	WCHAR id[MAX_PATH], owner[MAX_PATH];
	if (!field(query, L"\"Ids\"", id) || !field(query, L"\"Owners\"", owner))
		return E_INVALIDARG;
	return answer(systems, is_running(id, owner) ? L"[{\"Id\":\"%ls\"}]" : L"[]", id);
}

API HcsCloseComputeSystem(ref_t *system) { return close_handle(system); }

API HcsStartComputeSystem(ref_t *system, const WCHAR *options, WCHAR **result)
{
	UNLESS_FAULTY(system);
	return complete(system, START_COMPLETED);
}

API HcsPauseComputeSystem(ref_t *system, const WCHAR *options, WCHAR **result)
{
	each_process(system, function("ntdll", "NtSuspendProcess"));
	return complete(system, PAUSE_COMPLETED);
}

API HcsResumeComputeSystem(ref_t *system, const WCHAR *options, WCHAR **result)
{
	each_process(system, function("ntdll", "NtResumeProcess"));
	return complete(system, RESUME_COMPLETED);
}

static LONG WINAPI ask_to_end(HANDLE process)
{
	return CloseHandle(CreateRemoteThread(process, NULL, 0, function("kernel32", "CtrlRoutine"), (void *)CTRL_SHUTDOWN_EVENT, 0, NULL));
}

API HcsShutdownComputeSystem(ref_t *system, const WCHAR *options, WCHAR **result)
{
	UNLESS_FAULTY(system);
	if (has_ended(system))
		return ALREADY_STOPPED;
	each_process(system, ask_to_end);
	kill_later(system, 0, SHUTDOWN_MS, TERMINATED);
	return PENDING;
}

API HcsTerminateComputeSystem(ref_t *system, const WCHAR *options, WCHAR **result)
{
	UNLESS_FAULTY(system);
	if (has_ended(system))
		return ALREADY_STOPPED;
	kill_later(system, 0, 0, TERMINATED);
	return PENDING;
}

API HcsGetComputeSystemProperties(ref_t *system, const WCHAR *query, WCHAR **properties, WCHAR **result)
{
	if (wcsstr(query, L"PropertyTypes") && has_ended(system))
		return ALREADY_STOPPED;
	WCHAR list[TEXT / 2] = L"", *end = list;
	ULONG_PTR pids[MAX_PIDS];
	for (DWORD i = list_pids(system, pids); i-- > 0;)
		end += swprintf(end, 32, L"{\"ProcessId\":%lu}%ls", (ULONG)pids[i], i ? L"," : L"");
	// The figures are fixed, so that a test can tell whether each reaches its field.
	return answer(properties,
		      L"{\"Id\":\"%ls\",\"SystemType\":\"Container\",\"ProcessList\":[%ls],\"Statistics\":{\"Uptime100ns\":1,"
		      L"\"Processor\":{\"TotalRuntime100ns\":5,\"RuntimeUser100ns\":3,\"RuntimeKernel100ns\":2},\"Memory\":"
		      L"{\"MemoryUsageCommitBytes\":7,\"MemoryUsageCommitPeakBytes\":8,\"MemoryUsagePrivateWorkingSetBytes\":6}}}",
		      system->id, list);
}

// Processes

// hcsshim's end of a stream must be overlapped, and so a named pipe.
static void make_stream(BOOL input, HANDLE *ours, HANDLE *theirs)
{
	static LONG count;
	WCHAR name[MAX_PATH];
	SECURITY_ATTRIBUTES inherited = {sizeof inherited, NULL, TRUE};
	swprintf(name, ARRAYSIZE(name), L"\\\\.\\pipe\\standin-%lu-%ld", GetCurrentProcessId(), InterlockedIncrement(&count));
	*ours = CreateNamedPipeW(name, (input ? PIPE_ACCESS_OUTBOUND : PIPE_ACCESS_INBOUND) | FILE_FLAG_OVERLAPPED, 0, 1, 65536, 65536, 0, NULL);
	*theirs = CreateFileW(name, input ? GENERIC_READ : GENERIC_WRITE, 0, &inherited, OPEN_EXISTING, 0, NULL);
}

static void read_environment(const WCHAR *document, WCHAR *block)
{
	const WCHAR *at = wcsstr(document, L"\"Environment\":{");
	for (at = at ? wcschr(at, '{') : L"}"; *at != '}'; block += wcslen(block) + 1) {
		at = read_string(at + 1, block);
		wcscat(block, L"=");
		at = read_string(at + 1, block + wcslen(block));
	}
	memcpy(block, L"SystemRoot=C:\\windows\0", sizeof L"SystemRoot=C:\\windows\0");
}

API HcsCreateProcess(ref_t *system, const WCHAR *document, process_info_t *info, ref_t **process, WCHAR **result)
{
	if (has_ended(system))
		return ALREADY_STOPPED;
	note(system->id, L"process", document);
	static const WCHAR *wanted[] = {L"\"CreateStdInPipe\"", L"\"CreateStdOutPipe\"", L"\"CreateStdErrPipe\""};
	HANDLE theirs[3];
	for (int i = 0; i < 3; i++)
		make_stream(i == 0, &info->streams[i], &theirs[i]);

	void *attributes[32];
	SIZE_T size = sizeof attributes;
	STARTUPINFOEXW startup = {
		{.cb = sizeof startup, .dwFlags = STARTF_USESTDHANDLES, .hStdInput = theirs[0], .hStdOutput = theirs[1], .hStdError = theirs[2]},
		(void *)attributes,
	};
	InitializeProcThreadAttributeList(startup.lpAttributeList, 2, 0, &size);
	UpdateProcThreadAttribute(startup.lpAttributeList, 0, PROC_THREAD_ATTRIBUTE_HANDLE_LIST, theirs, sizeof theirs, NULL, NULL);
	UpdateProcThreadAttribute(startup.lpAttributeList, 0, 0x2000d /* the job list */, &system->object, sizeof(HANDLE), NULL, NULL);

	WCHAR line[TEXT], directory[TEXT], environment[TEXT];
	PROCESS_INFORMATION made;
	read_environment(document, environment);
	BOOL ok = CreateProcessW(NULL, field(document, L"\"CommandLine\"", line), NULL, NULL, TRUE,
				 EXTENDED_STARTUPINFO_PRESENT | CREATE_UNICODE_ENVIRONMENT | DETACHED_PROCESS, environment,
				 field(document, L"\"WorkingDirectory\"", directory), &startup.StartupInfo, &made);
	HRESULT outcome = ok ? S_OK : last_error();
	for (int i = 0; i < 3; i++) {
		CloseHandle(theirs[i]);
		if (!ok || !wcsstr(document, wanted[i])) {
			CloseHandle(info->streams[i]);
			info->streams[i] = NULL;
		}
	}
	if (ok) {
		CloseHandle(made.hThread);
		info->pid = made.dwProcessId;
		*process = new_handle(system->id, made.hProcess, copy(made.hProcess), PROCESS_EXITED);
	}
	return outcome;
}

API HcsOpenProcess(ref_t *system, DWORD pid, ref_t **process, WCHAR **result)
{
	HANDLE opened = OpenProcess(PROCESS_ALL_ACCESS, FALSE, pid);
	if (!opened)
		return HRESULT_FROM_WIN32(ERROR_NOT_FOUND);
	*process = new_handle(system->id, opened, copy(opened), PROCESS_EXITED);
	return S_OK;
}

API HcsCloseProcess(ref_t *process) { return close_handle(process); }

API HcsModifyProcess(ref_t *process, const WCHAR *request, WCHAR **result)
{
	note(process->id, L"process", request);
	return S_OK;
}

API HcsTerminateProcess(ref_t *process, WCHAR **result)
{
	UNLESS_FAULTY(process);
	if (has_ended(process))
		return E_ACCESSDENIED; // as Windows does
	kill_later(process, 0, 0, TERMINATED);
	return S_OK;
}

API HcsGetProcessProperties(ref_t *process, WCHAR **properties, WCHAR **result)
{
	UNLESS_FAULTY(process);
	DWORD code;
	GetExitCodeProcess(process->object, &code);
	return answer(properties, L"{\"Exited\":%ls,\"ExitCode\":%lu}", has_ended(process) ? L"true" : L"false", code);
}

// Layers

static WCHAR *in_layer(const WCHAR *layer, const WCHAR *name, WCHAR path[2 * MAX_PATH])
{
	swprintf(path, 2 * MAX_PATH, L"%ls\\%ls", layer, name);
	return path;
}

#define IN_LAYER(name) in_layer(layer, name, (WCHAR[2 * MAX_PATH]){0})

static BOOL exists(const WCHAR *path) { return GetFileAttributesW(path) != INVALID_FILE_ATTRIBUTES; }

API ActivateLayer(void *driver, const WCHAR *layer) { return CreateDirectoryW(IN_LAYER(L"active"), NULL) ? S_OK : last_error(); }

API PrepareLayer(void *driver, const WCHAR *layer, void *parents, ULONG count)
{
	return count > 0 && exists(IN_LAYER(L"active")) && CreateDirectoryW(IN_LAYER(L"prepared"), NULL) ? S_OK : E_INVALIDARG;
}

API UnprepareLayer(void *driver, const WCHAR *layer) { return RemoveDirectoryW(IN_LAYER(L"prepared")) ? S_OK : last_error(); }

API DeactivateLayer(void *driver, const WCHAR *layer)
{
	if (exists(IN_LAYER(L"prepared")))
		return HRESULT_FROM_WIN32(ERROR_BUSY);
	RemoveDirectoryW(IN_LAYER(L"active"));
	return S_OK;
}

// Wine has no volumes to mount, so the layer's own directory stands for one.
API GetLayerMountPath(void *driver, const WCHAR *layer, ULONG_PTR *length, WCHAR *path)
{
	*length = wcslen(layer) + 1;
	if (path)
		wcscpy(path, layer);
	return S_OK;
}

API NameToGuid(const WCHAR *name, GUID *guid)
{
	*guid = (GUID){0};
	for (; *name; name++)
		guid->Data1 = guid->Data1 * 31 + *name;
	return S_OK;
}

// Network namespaces: any that is asked for exists, and has one endpoint.

API HcnEnumerateNamespaces(const WCHAR *query, WCHAR **namespaces, WCHAR **result)
{
	WCHAR filter[TEXT], id[MAX_PATH];
	if (!field(query, L"\"Filter\"", filter) || !field(filter, L"\"ID\"", id))
		return E_INVALIDARG;
	return answer(namespaces, L"[\"%ls\"]", id);
}

API HcnOpenNamespace(GUID *id, void **namespace, WCHAR **result)
{
	*namespace = (void *)(ULONG_PTR)id->Data1;
	return S_OK;
}

API HcnQueryNamespaceProperties(void *namespace, const WCHAR *query, WCHAR **properties, WCHAR **result)
{
	return answer(properties, L"{\"Resources\":[{\"Type\":\"Endpoint\",\"Data\":{\"ID\":\"endpoint-of-%lx\"}}]}", (ULONG)(ULONG_PTR)namespace);
}

API HcnCloseNamespace(void *namespace) { return S_OK; }
